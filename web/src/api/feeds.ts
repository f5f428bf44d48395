import { useEffect, useRef, useState, useSyncExternalStore } from "react";
import { ApiError, CLOSED_BY_ERROR, createSocket, UNREACHABLE } from "./calls";

// The console sends a heartbeat every 2 s.
const SILENCE_MILLISECONDS = 8000;
const RETRY_MILLISECONDS = [300, 1000, 2000, 4000];
const ENDED = 1000;
// These are the answer, and not a lack of one.
const REFUSALS = [400, 403, 404, 409];

export interface Feed<T> {
  data?: T;
  error?: ApiError;
  /** The feed has broken off, so `data` may be old. It connects again by itself. */
  isStale: boolean;
}

export interface Outage {
  since: number;
  cause: string;
}

const outages = new Map<symbol, Outage>();
const listeners = new Set<() => void>();

function report(feed: symbol, cause?: string) {
  if (outages.get(feed)?.cause === cause) return;
  if (cause) outages.set(feed, { since: outages.get(feed)?.since ?? Date.now(), cause });
  else outages.delete(feed);
  listeners.forEach((listener) => listener());
}

function subscribe(listener: () => void) {
  listeners.add(listener);
  return () => void listeners.delete(listener);
}

/** That of the feed which has been broken longest, if any is. */
export function useOutage(): Outage | undefined {
  return useSyncExternalStore(subscribe, () => outages.values().next().value);
}

/**
 * Follows a feed for as long as the component is shown. Without `reduce`, the data is the latest message.
 * With it, the state starts afresh at the first message of each connection.
 */
export function useFeed<T, M = T>(path: string | null, reduce?: (state: T | undefined, message: M) => T): Feed<T> {
  const [feed, setFeed] = useState<Feed<T> & { path?: string }>({ isStale: false });
  const reducer = useRef(reduce);
  reducer.current = reduce;

  useEffect(() => {
    if (path === null) return;
    const id = Symbol();
    let socket: WebSocket;
    let timer: number;
    let failures = 0;

    function hangUp() {
      clearTimeout(timer);
      socket.onmessage = socket.onclose = null;
      socket.close();
    }

    function fail(status: number, cause: string) {
      hangUp();
      const [error, isStale] = [new ApiError(status, "", cause), !REFUSALS.includes(status)];
      setFeed((last) => ({ path: path!, data: isStale && last.path === path ? last.data : undefined, error, isStale }));
      report(id, isStale ? cause : undefined);
      timer = setTimeout(connect, RETRY_MILLISECONDS[Math.min(failures++, RETRY_MILLISECONDS.length - 1)]);
    }

    function expectMore() {
      clearTimeout(timer);
      timer = setTimeout(() => fail(0, UNREACHABLE), SILENCE_MILLISECONDS);
    }

    function connect() {
      let data: T | undefined;
      socket = createSocket(path!);
      expectMore();
      socket.onmessage = (event) => {
        expectMore();
        if (!event.data) return;
        const message = JSON.parse(event.data);
        data = reducer.current ? reducer.current(data, message) : message;
        failures = 0;
        setFeed({ path: path!, data, isStale: false });
        report(id);
      };
      socket.onclose = ({ code, reason }) => {
        if (code !== ENDED) return fail(Math.max(code - CLOSED_BY_ERROR, 0), reason || UNREACHABLE);
        clearTimeout(timer);
        report(id);
      };
    }

    connect();
    return () => {
      hangUp();
      report(id);
    };
  }, [path]);

  return feed.path === path ? feed : { isStale: false };
}
