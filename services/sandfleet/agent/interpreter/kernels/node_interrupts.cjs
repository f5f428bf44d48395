// A thread of node_kernel.cjs that takes interrupts, since a cell in a loop leaves the main one no turn.
"use strict";

const inspector = require("node:inspector");
const net = require("node:net");
const readline = require("node:readline");
const { parentPort, workerData } = require("node:worker_threads");

const PATIENCE_MILLISECONDS = 250;
const { interrupts, runningCount } = workerData;

function stopIfRunning(count) {
  if (Atomics.load(runningCount, 0) !== count) return;
  const session = new inspector.Session();
  session.connectToMainThread();
  session.post("Runtime.terminateExecution", () => {
    session.disconnect();
    parentPort.postMessage(count); // The first may have been what was terminated.
  });
}

readline.createInterface({ input: new net.Socket({ fd: interrupts, writable: false }) }).on("line", (line) => {
  parentPort.postMessage(Number(line));
  setTimeout(stopIfRunning, PATIENCE_MILLISECONDS, Number(line));
});
