// The session is kept in the origin's storage and never in a cookie, which every port and subdomain could set.
import { useSyncExternalStore } from "react";

export interface Viewer {
  isAdmin: boolean;
  owner?: string;
  namespace?: string;
}

export interface Session {
  token: string;
  viewer: Viewer;
}

const STORED_AS = "sandfleet-session";
const listeners = new Set<() => void>();

function read(storage: Storage): Session | null {
  try {
    return JSON.parse(storage.getItem(STORED_AS) ?? "null");
  } catch {
    return null;
  }
}

// Each tab keeps its own, so one can be an owner's and one the administrator's. A new tab takes the latest.
let state: { session: Session | null; ended?: string } = { session: read(sessionStorage) ?? read(localStorage) };
if (state.session) sessionStorage.setItem(STORED_AS, JSON.stringify(state.session));

function set(next: typeof state) {
  state = next;
  listeners.forEach((listener) => listener());
}

export function startSession(session: Session) {
  for (const storage of [sessionStorage, localStorage]) storage.setItem(STORED_AS, JSON.stringify(session));
  set({ session });
}

/** Ends the session with this token, if it is still the tab's. `why` is shown on the sign-in page. */
export function endSession(token: string, why?: string) {
  for (const storage of [sessionStorage, localStorage]) {
    if (read(storage)?.token === token) storage.removeItem(STORED_AS);
  }
  if (state.session?.token === token) set({ session: null, ended: why });
}

const signOuts = new BroadcastChannel("sandfleet-sign-out");
signOuts.onmessage = () => endSession(sessionToken());

/** In every tab. */
export function signOut() {
  localStorage.removeItem(STORED_AS);
  signOuts.postMessage(null);
  endSession(sessionToken());
}

export function sessionToken(): string {
  return state.session?.token ?? "";
}

export function currentViewer(): Viewer | undefined {
  return state.session?.viewer;
}

function subscribe(listener: () => void) {
  listeners.add(listener);
  return () => void listeners.delete(listener);
}

export function useSession() {
  return useSyncExternalStore(subscribe, () => state);
}

export function useViewer(): Viewer {
  return useSession().session?.viewer ?? { isAdmin: false };
}
