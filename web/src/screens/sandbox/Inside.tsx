import type { ReactNode } from "react";
import { useViewer } from "../../api";
import { Empty } from "../../components";
import { has, type TabProps } from "./sandbox";

/** Shows its children if the sandbox's agent can be asked for `what`, and otherwise says why not. */
export function Inside({ sandbox, what, children }: TabProps & { what: string; children: ReactNode }) {
  const { isAdmin } = useViewer();
  if (sandbox.state === "ended") {
    return <Empty title="This sandbox has ended">Nothing inside it can be seen any more. Its timeline and its snapshots are still here.</Empty>;
  }
  if (!has(sandbox, "agent")) {
    return (
      <Empty title="This sandbox does not run the agent">
        So it has no terminal, files, commands, charts or snapshots. Claim from a template or a pool that has spec.agent.
      </Empty>
    );
  }
  if (isAdmin) {
    return (
      <Empty title={`Only its owner can see its ${what}`}>
        That takes the sandbox's token, which the administrator does not get.
      </Empty>
    );
  }
  if (sandbox.state === "paused") {
    return <Empty title="This sandbox is paused">Looking at it does not wake it. Resume it to see its {what}.</Empty>;
  }
  if (sandbox.state !== "running") {
    return <Empty title={`This sandbox is ${sandbox.state}`}>You will see its {what} here as soon as it runs.</Empty>;
  }
  return children;
}
