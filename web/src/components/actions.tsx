import { Text } from "@mantine/core";
import { modals } from "@mantine/modals";
import { notifications } from "@mantine/notifications";
import type { ReactNode } from "react";
import { useSearchParams } from "wouter";
import { sentence } from "./format";

/** Asks before something is destroyed. Enter alone cancels. */
export function confirm({ title, message, action }: { title: string; message: ReactNode; action: string }) {
  return new Promise<boolean>((resolve) =>
    modals.openConfirmModal({
      title: <b>{title}</b>,
      children: (
        <Text component="div" size="sm">
          {message}
        </Text>
      ),
      labels: { confirm: action, cancel: "Cancel" },
      confirmProps: { color: "red" },
      cancelProps: { "data-autofocus": true },
      onConfirm: () => resolve(true),
      onClose: () => resolve(false),
    }),
  );
}

/** Returns the work's result, or shows why it failed and returns undefined. */
export async function attempt<T>(work: Promise<T> | (() => Promise<T>), done?: string): Promise<T | undefined> {
  const closeButtonProps = { "aria-label": "Dismiss" };
  try {
    const result = await (typeof work === "function" ? work() : work);
    if (done) notifications.show({ message: done, color: "teal", closeButtonProps });
    return result;
  } catch (error) {
    const message = sentence((error as Error).message);
    notifications.show({ title: "That failed", message, color: "red", autoClose: 15_000, closeButtonProps });
  }
}

/** Like `useState`, for text that is kept in the URL's query. */
export function useParam(name: string, fallback = ""): [string, (value: string | null) => void] {
  // Not the router's own parameters, which it decodes twice: a file "a%20b" would become "a b".
  const [, setParameters] = useSearchParams();
  const parameters = new URLSearchParams(location.search);

  function set(value: string | null) {
    const next = new URLSearchParams(location.search);
    if (value && value !== fallback) next.set(name, value);
    else next.delete(name);
    setParameters(next, { replace: true });
  }

  return [parameters.get(name) ?? fallback, set];
}
