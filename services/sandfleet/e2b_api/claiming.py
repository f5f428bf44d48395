"""Finding what a create's template stands for, and claiming from that."""

import contextlib
import time

from sandfleet.client import AsyncSandbox, Code, SandfleetError
from sandfleet.client.options import ClaimOptions
from sandfleet.e2b_api import sizes, snapshots
from sandfleet.e2b_api.bodies import NewSandbox
from sandfleet.e2b_api.caller import Caller
from sandfleet.e2b_api.creating import claim_once, claim_options, keyless_claim_id
from sandfleet.e2b_api.errors import ApiError, no_such_template
from sandfleet.e2b_api.templates.catalog import Catalog
from sandfleet.e2b_api.templates.images import ImageTemplate
from sandfleet.messages.labels import is_subdomain
from sandfleet.messages.requests import is_snapshot_id


class Create:
    """One create. Its template is a built one, or else a pool, or else a snapshot."""

    def __init__(self, caller: Caller, new: NewSandbox, idempotency_key: str | None) -> None:
        self._caller = caller
        self._client = caller.client
        self._catalog = Catalog(caller)
        self._new = new
        self._key = idempotency_key
        self._options = claim_options(new, caller.namespace, caller.settings.create_seconds)
        self._seconds = self._options["timeout_seconds"] or 0

    async def run(self) -> AsyncSandbox:
        wait, new = self._caller.wait, self._new
        wait.seconds = max(wait.seconds, self._seconds)
        image = ImageTemplate.asked_by(new, self._caller.settings.image_metadata_key)
        try:
            sandbox = await (self._from_image(image) if image else self._from_template(new.template_id))
        except SandfleetError as error:
            if error.code == Code.QUOTA_EXCEEDED:
                # Harbor waits for its turn only after these words.
                message = f"you have your maximum number of concurrent sandboxes: {error.message}"
                raise ApiError(429, message) from error
            raise
        if refusal := sizes.refusal(new, sandbox.size):
            await self._client.release(sandbox.id)
            raise refusal
        return sandbox

    async def _from_image(self, image: ImageTemplate) -> AsyncSandbox:
        began = time.monotonic()
        await image.build(self._caller, self._seconds)
        if not self._key:  # A repeat must ask for the very same claim.
            self._options["timeout_seconds"] = max(1, self._seconds - (time.monotonic() - began))
        return await self._claim(None, {"template": image.name}, self._key)

    async def _from_template(self, template: str) -> AsyncSandbox:
        snapshot = snapshots.reference_in(template, self._client.owner)
        if not (snapshot and is_snapshot_id(snapshot)):
            try:
                return await self._from_stock(template)
            except (SandfleetError, ApiError) as error:
                failure = error if isinstance(error, ApiError) else ApiError.of(error)
                if failure.status != 404:
                    raise
                if not (snapshot and await self._has_snapshot(snapshot)):
                    if isinstance(error, ApiError):
                        raise
                    raise no_such_template(template, error.message) from error
        return await self._claim(None, {"snapshot": snapshot}, self._key and f"{self._key}/snapshot")

    async def _from_stock(self, template: str) -> AsyncSandbox:
        if "." in template and is_subdomain(template):  # Only a pool can have that name.
            return await self._claim(template, {}, self._key)
        reference = self._catalog.reference(template)
        await self._refuse_other_sizes(reference)
        return await self._claim(None, {"template": reference}, self._key)

    async def _refuse_other_sizes(self, reference: str) -> None:
        """Early, where a builder can tell, so that no sandbox is used up."""
        if not (self._new.cpu_count or self._new.memory_mb):
            return
        template = None
        with contextlib.suppress(ApiError):
            template = await self._catalog.find(reference)
        build = template.build if template else None
        if build and build.state == "ready" and (refusal := sizes.refusal(self._new, sizes.of_build(build))):
            raise refusal

    async def _claim(self, pool: str | None, source: ClaimOptions, key: str | None) -> AsyncSandbox:
        options = self._options | source
        if key:
            return await claim_once(self._client, pool, options, key)
        return await self._client.claim(pool, **(options | {"id": keyless_claim_id()}))

    async def _has_snapshot(self, name: str) -> bool:
        with contextlib.suppress(SandfleetError):  # Where there are no snapshots, the first error stands.
            owned = await self._client.snapshots(namespace=self._caller.namespace)
            return any(each.name == name for each in owned)
        return False
