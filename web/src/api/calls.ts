import { endSession, sessionToken } from "./session";

/** A WebSocket's close code is this plus an HTTP status. */
export const CLOSED_BY_ERROR = 4000;
export const UNREACHABLE = "the console does not answer";

export class ApiError extends Error {
  constructor(
    readonly status: number,
    readonly code: string,
    message: string,
  ) {
    super(message);
  }
}

/** Like `fetch`, but signed in, and a refusal is thrown as an `ApiError`. */
export async function request(method: string, path: string, init: RequestInit = {}): Promise<Response> {
  const token = sessionToken();
  const headers = { ...init.headers, Authorization: `Bearer ${token}` };
  const response = await fetch(path, { ...init, method, headers, credentials: "same-origin" }).catch((cause) => {
    throw init.signal?.aborted ? cause : new ApiError(0, "unavailable", UNREACHABLE);
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  if (response.status === 401 && path !== "/api/session") endSession(token, error?.message);
  throw new ApiError(response.status, error?.code ?? "unavailable", error?.message ?? `HTTP ${response.status}`);
}

export async function call<T>(method: string, path: string, body?: unknown): Promise<T> {
  const init = { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  return (await request(method, path, body === undefined ? {} : init)).json();
}

/** Has the browser save the answer as it arrives. A refusal shows in a tab of its own. */
export function download(path: string) {
  const form = Object.assign(document.createElement("form"), { method: "POST", action: path, target: "_blank" });
  form.append(Object.assign(document.createElement("input"), { type: "hidden", name: "session", value: sessionToken() }));
  document.body.append(form);
  form.submit();
  form.remove();
}

/** The socket signs in as soon as it is open. */
export function createSocket(path: string): WebSocket {
  const token = sessionToken();
  const socket = new WebSocket(`${location.origin.replace(/^http/, "ws")}/ws${path}`);
  socket.binaryType = "arraybuffer";
  socket.addEventListener("open", () => socket.send(token));
  socket.addEventListener("close", ({ code, reason }) => {
    if (code === CLOSED_BY_ERROR + 401) endSession(token, reason);
  });
  return socket;
}

export function openSocket(path: string): Promise<WebSocket> {
  const socket = createSocket(path);
  return new Promise((resolve, reject) => {
    socket.addEventListener("open", () => resolve(socket));
    socket.addEventListener("close", () => reject(new ApiError(0, "unavailable", UNREACHABLE)));
  });
}

/** The path with those of the parameters that are set. */
export function withQuery(path: string, parameters: Record<string, string | number | null | undefined>): string {
  const given = Object.entries(parameters).filter(([, value]) => value || value === 0);
  return given.length ? `${path}?${new URLSearchParams(given.map(([name, value]) => [name, String(value)]))}` : path;
}
