// A command's output on a terminal, which also takes input if the command has one of its own.

import { Group, Loader, Text } from "@mantine/core";
import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";
import "@xterm/xterm/css/xterm.css";
import { useEffect, useRef, useState } from "react";
import { openSocket } from "../../api";
import "./Screen.css";

const RETRY_MILLISECONDS = 1000;
const INPUT_BYTES = 16 << 10;
const SCROLLBACK_LINES = 10_000;
const CLOSED_AS_UNKNOWN = 4404;

type Status = { is: "connecting" | "live" } | { is: "broken" | "gone"; why: string } | { is: "ended"; code: number };

/** Follows the command at `path`, and again after each break. Returns the function that stops that. */
function attach(terminal: Terminal, path: string, takesInput: boolean, report: (status: Status) => void) {
  let socket: WebSocket | undefined;
  let isLive = false;
  let isOver = false;
  let timer = 0;
  const send = (message: string | Uint8Array<ArrayBuffer>, over = socket) => {
    if (over?.readyState === WebSocket.OPEN) over.send(message);
  };
  const sendSize = () => takesInput && send(JSON.stringify({ size: [terminal.cols, terminal.rows] }));
  // Until the kept output has been shown, what the terminal says answers questions of the past.
  const type = (bytes: Uint8Array) => {
    for (let at = 0; isLive && at < bytes.length; at += INPUT_BYTES) send(bytes.slice(at, at + INPUT_BYTES));
  };
  terminal.onData((text) => type(new TextEncoder().encode(text)));
  terminal.onBinary((text) => type(Uint8Array.from(text, (char) => char.charCodeAt(0))));
  terminal.onResize(sendSize);

  function retry(why: string) {
    isLive = false;
    if (isOver) return;
    report({ is: "broken", why });
    timer = window.setTimeout(connect, RETRY_MILLISECONDS);
  }

  function follow(opened: WebSocket) {
    if (isOver) return opened.close();
    let isFirst = true;
    socket = opened;
    opened.onmessage = ({ data }) => {
      if (isOver) return;
      if (isFirst) terminal.write("\x1bc"); // Each connection brings all that is kept.
      isFirst = false;
      if (data instanceof ArrayBuffer) {
        return terminal.write(new Uint8Array(data), () => send(JSON.stringify({ shown: data.byteLength }), opened));
      }
      const { exitCode } = JSON.parse(data);
      if (exitCode !== undefined) {
        [isOver, isLive] = [true, false];
        return report({ is: "ended", code: exitCode });
      }
      terminal.write("", () => {
        if (isOver || opened.readyState !== WebSocket.OPEN) return;
        isLive = takesInput;
        sendSize();
        report({ is: "live" });
      });
    };
    opened.onclose = ({ code, reason }) => {
      if (code === CLOSED_AS_UNKNOWN && !isOver) report({ is: "gone", why: reason });
      else retry(reason);
    };
  }

  const connect = () => openSocket(path).then(follow, (error: Error) => retry(error.message));
  connect();
  return () => {
    isOver = true;
    clearTimeout(timer);
    socket?.close();
  };
}

export function Screen({ path, takesInput, height }: { path: string; takesInput: boolean; height: string }) {
  const element = useRef<HTMLDivElement>(null);
  const footer = useRef<HTMLDivElement>(null);
  const [status, setStatus] = useState<Status>({ is: "connecting" });

  useEffect(() => {
    const terminal = new Terminal({
      convertEol: !takesInput,
      disableStdin: !takesInput,
      cursorInactiveStyle: takesInput ? "outline" : "none",
      fontFamily: 'ui-monospace, SFMono-Regular, Menlo, Consolas, "DejaVu Sans Mono", monospace',
      fontSize: 13,
      lineHeight: 1.2,
      scrollback: SCROLLBACK_LINES,
      linkHandler: { activate: () => {} }, // Output stays text, even if it declares a link.
      theme: { background: "#111317", foreground: "#dfe3ea", selectionBackground: "#3b4b6b" },
    });
    const fit = new FitAddon();
    terminal.loadAddon(fit);
    terminal.open(element.current!);
    terminal.attachCustomKeyEventHandler((event) => {
      if (!(event.key === "Escape" && event.shiftKey)) return takesInput || event.key !== "Tab";
      footer.current?.focus();
      return false;
    });
    const sizes = new ResizeObserver(() => fit.fit());
    sizes.observe(element.current!);
    if (takesInput) terminal.focus();
    setStatus({ is: "connecting" });
    const detach = attach(terminal, path, takesInput, setStatus);
    return () => {
      detach();
      sizes.disconnect();
      terminal.dispose();
    };
  }, [path, takesInput]);

  return (
    <div className="screen" role="group" aria-label={takesInput ? "Terminal" : "Output"}>
      <div ref={element} style={{ height }} />
      <Group ref={footer} tabIndex={-1} className="screen-footer" justify="space-between" gap="xs">
        <Group role="status" gap={8} wrap="nowrap">
          {["connecting", "broken"].includes(status.is) && <Loader size={12} color="gray" />}
          <Text size="xs">{described(status, takesInput)}</Text>
        </Group>
        {takesInput && <Text size="xs">Shift+Esc leaves the terminal</Text>}
      </Group>
    </div>
  );
}

function described(status: Status, takesInput: boolean): string {
  switch (status.is) {
    case "connecting":
      return "Connecting";
    case "live":
      return takesInput ? "Connected" : "Running";
    case "broken":
      return status.why ? `Reconnecting: ${status.why}` : "Reconnecting";
    case "gone":
      return `No longer kept: ${status.why}`;
    case "ended":
      return status.code < 0 ? "Ended by a signal" : `Ended with exit code ${status.code}`;
  }
}
