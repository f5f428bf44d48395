"""The wire between the agent in a sandbox and those who call it. It knows neither NATS nor Kubernetes.

The agent listens on one port, `pod.AGENT_PORT`, and answers:

    GET  /health        Anyone, always. 204 with the headers of `identity.Identity`.
    POST /init          Signed (`signing`). Takes `messages.Init`. 204, also for a repeat of the same init;
                        401 for a signature that is bad or for another Pod; 409 for a different init.
    POST /mount         Signed. Takes `messages.Mount`. 204 once the volume is at its path, also for a
                        repeat; 4xx if trying again cannot help; 503 if the driver does not answer yet.
    GET  /metrics       Access token. `?start&end` in Unix seconds, both optional and inclusive. 200 with an
                        array of `messages.Metric`, oldest first; without `end`, the last one is from now.
    GET  /logs          Access token. Commands' starts and ends. Takes the query of E2B's route for logs.
    GET  /commands      Access token. The running and the kept commands. /commands/epoch gives the epoch.
    GET  /envs          Access token. 200 with the init's variables as one object.
    GET, POST /files    Access token, or a signature in the query (`signed_urls`).
    POST /process.Process/*, /filesystem.Filesystem/*    Access token. Connect RPC in JSON (`frames`).
    POST /execute       Access token. Runs code in a context.
    /contexts...        Access token or traffic token.
    POST /build/...     Access token. Accounts and uploads for a template's build (`building`).
    GET  /tunnel        The gateway, also before init. Carries bytes to another port (`tunnel`).
    GET  /forward       Access token. The same over a WebSocket.
    POST /snapshot, /restore    Signed, also before init. Save and restore changed files (`snapshots`).
    POST /prepare       Signed, before init. Runs the pool's start and ready commands (`preparation`).

An error is `{"code": <HTTP status>, "message": ...}`; on the RPC routes `code` is Connect's name for it.
Until it is initialised, the agent answers all but /health, /init and the routes for before init with 503
and does nothing else, so such a request may be sent again. A missing or wrong token gets 401.

**The interpreter.** The SDK addresses /execute and /contexts to `pod.INTERPRETER_PORT`. Nothing listens
there: for a sandbox that runs the agent, the gateway sends that port's requests to `pod.AGENT_PORT`, with
both token headers, and never treats either port as a public preview.

The SDK sends /contexts no access token, only the traffic token, and that only if it was issued one. So every
sandbox is issued one, public or not. Its holder may be a mere viewer of a preview, and so /contexts starts no
process: it lists, records and forgets contexts and stops their kernels. Only /execute starts a kernel.

**Restarts.** An agent keeps its init in memory only. A restart closes every connection to it, and a caller
asks /health first on each new connection, so the very next request finds `initialised` false and a new
`boot`. Whoever sees that has init and the mounts sent again, then goes on. Every other answer carries the
same headers, which tells the 503 of an agent that waits for init from any other.
"""
