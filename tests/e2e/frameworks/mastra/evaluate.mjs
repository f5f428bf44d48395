// Mastra builds its default template on `base`, and keeps a file across a stop and a start.
import { writeFileSync } from "node:fs";
import { E2BSandbox } from "@mastra/e2b";

async function output(sandbox, script) {
  const done = await sandbox.executeCommand("bash", ["-c", script]);
  if (done.exitCode !== 0) throw new Error(`${script}: ${done.stderr}`);
  return done.stdout.trim();
}

const first = new E2BSandbox({ id: "workspace" });
await first._start();
const installed = await output(first, "echo $(id -un) $(command -v s3fs) | tee kept.txt");
await first._stop();

const second = new E2BSandbox({ id: "workspace" });
await second._start();
const kept = await output(second, "cat kept.txt");
await second._destroy();

writeFileSync("results.json", JSON.stringify({ installed, kept }));
