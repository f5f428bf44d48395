"""Answers a sandbox's queries. For a closed one, only the lower-case form of an allowed name goes out."""

import asyncio
import time

import dns.exception
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rrset

from sandfleet.firewall.context import Context
from sandfleet.firewall.dns.names import clean_name
from sandfleet.firewall.dns.resolver import ADDRESS_TYPES, ResolutionError, resolver_of

MAX_QUERY_BYTES = 1024
PLAIN_UDP_BYTES, MAX_UDP_BYTES = 512, 1232
SEARCH_SECONDS = 1
MAX_SEARCHES = 256


class Filter:
    def __init__(self, context: Context) -> None:
        self._context, self._resolver = context, resolver_of(context)
        # Denials of names in a search domain. Each waits for the bare name, which takes its place.
        self._searches: dict[str, asyncio.TimerHandle] = {}

    async def answer(self, wire: bytes, *, over_tcp: bool) -> bytes | None:
        """None for what is no query."""
        try:
            query = dns.message.from_wire(wire[:MAX_QUERY_BYTES])
            response = dns.message.make_response(query, recursion_available=True, our_payload=MAX_UDP_BYTES)
        except (dns.exception.DNSException, ValueError):
            return None
        try:
            response.set_rcode(await self._fill(query, response))
        except ResolutionError:
            response.set_rcode(dns.rcode.SERVFAIL)
        size = 2**16 - 1 if over_tcp else min(max(query.payload, PLAIN_UDP_BYTES), MAX_UDP_BYTES)
        try:
            return response.to_wire(max_size=size, prefer_truncation=True, prepend_length=over_tcp)
        except dns.exception.DNSException:
            return None

    async def _fill(self, query: dns.message.Message, response: dns.message.Message) -> dns.rcode.Rcode:
        if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
            response.question = []
            return dns.rcode.REFUSED
        question, policy = query.question[0], self._context.policy
        text = question.name.to_text(omit_final_dot=True).lower()
        if not policy.is_closed:
            rebuilt = dns.message.make_query(question.name, question.rdtype, question.rdclass)
            # The root is no allowed name, so the attempts end if the sandbox closes meanwhile.
            real = await self._resolver.ask(rebuilt, ".")
            response.answer, response.authority = real.answer, real.authority
            return real.rcode()
        name = clean_name(text)
        self._forget_searches_for(text)
        verdict = policy.judge_lookup(name or ".")
        if name is None or not verdict.allowed:
            self._deny(text, verdict.source)
            return dns.rcode.NXDOMAIN
        if question.rdclass != dns.rdataclass.IN or question.rdtype not in ADDRESS_TYPES:
            return dns.rcode.NOERROR
        answer = await self._resolver.resolve(name, question.rdtype)
        if answer.addresses:
            # Aliases are left out, since the sandbox may not look them up or connect to them by name.
            seconds = max(round(answer.expires_at - time.monotonic()), 0)
            response.answer.append(
                dns.rrset.from_text_list(question.name, seconds, "IN", question.rdtype, answer.addresses)
            )
        return dns.rcode.NOERROR if answer.exists else dns.rcode.NXDOMAIN

    def _deny(self, name: str, source: str) -> None:
        stems = [name.removesuffix(suffix) for suffix in self._suffixes() if name.endswith(suffix)]
        if any(clean_name(stem) and self._context.policy.judge_lookup(stem).allowed for stem in stems):
            return
        if not stems or len(self._searches) >= MAX_SEARCHES:
            self._context.denials.record("dns", source, host=name)
        elif name not in self._searches:
            loop = asyncio.get_running_loop()
            self._searches[name] = loop.call_later(SEARCH_SECONDS, self._end_search, name, source)

    def _end_search(self, name: str, source: str) -> None:
        del self._searches[name]
        self._context.denials.record("dns", source, host=name)

    def _forget_searches_for(self, name: str) -> None:
        for suffix in self._suffixes():
            if timer := self._searches.pop(name + suffix, None):
                timer.cancel()

    def _suffixes(self) -> list[str]:
        return [f".{domain.lower().strip('.')}" for domain in self._context.search_domains]
