// `node node_kernel.cjs LANGUAGE CELLS INTERRUPTS REPORTS`, of which the last three are descriptors of pipes.
// It runs cells as a browser's console does, and reports on them with the contents of Jupyter's messages.
"use strict";

const fs = require("node:fs");
const inspector = require("node:inspector");
const { stripTypeScriptTypes } = require("node:module");
const net = require("node:net");
const path = require("node:path");
const readline = require("node:readline");
const util = require("node:util");
const { promiseHooks } = require("node:v8");
const { Worker } = require("node:worker_threads");

const { importModule, requireModule } = require("./node_packages.cjs");
const { IMPORT, asScript } = require("./node_syntax.cjs");
const { runAs, watchTimers } = require("./node_timers.cjs");

// A cell's own declarations would hide these, as `import { setImmediate } from "timers/promises"` does.
const { Buffer, Error, JSON, Promise, process, setImmediate } = globalThis;

const MAX_JSON_CHARS = 2 ** 22;
const DISPLAY = Symbol.for("Jupyter.display");
const INTERRUPTED = { type: "error", ename: "Interrupted", evalue: "the cell was interrupted", traceback: [] };

const [language, ...descriptors] = process.argv.splice(2);
const [cells, interrupts, reports] = descriptors.map(Number);
const session = new inspector.Session();
const runningCount = new Int32Array(new SharedArrayBuffer(4));
const pause = new Int32Array(new SharedArrayBuffer(4));
const unsettled = new Set();
let endCell = () => {};

// It waits for a slow reader, and keeps no state that an interrupt could leave half changed.
function writeAll(descriptor, bytes) {
  for (let offset = 0; offset < bytes.length; ) {
    try {
      offset += fs.writeSync(descriptor, bytes, offset);
    } catch (error) {
      if (error.code !== "EAGAIN") throw error;
      Atomics.wait(pause, 0, 0, 1);
    }
  }
}

function writeDirectly(stream) {
  stream.write = (chunk, ...rest) => {
    const encoding = typeof rest[0] === "string" ? rest[0] : "utf8";
    writeAll(stream.fd, typeof chunk === "string" ? Buffer.from(chunk, encoding) : chunk);
    if (typeof rest.at(-1) === "function") process.nextTick(rest.at(-1));
    return true;
  };
}

function warn(text) {
  process.stderr.write(`${text}\n`);
}

function report(message) {
  writeAll(reports, Buffer.from(`${JSON.stringify(message)}\n`));
}

function post(method, parameters) {
  return new Promise((resolve, reject) => {
    session.post(method, parameters, (error, answer) => (error ? reject(error) : resolve(answer)));
  });
}

// Node crashes if it collects the promise of a script that has not ended, so that promise, its first, is kept.
function runScript(expression) {
  return new Promise((resolve, reject) => {
    let kept;
    const stopWatching = promiseHooks.onInit((promise) => {
      unsettled.add((kept = promise));
      stopWatching();
    });
    // `replMode` allows `await` at the top, and lets a cell with a `const` be run again.
    const parameters = { expression, replMode: true, awaitPromise: true, objectGroup: "cell" };
    session.post("Runtime.evaluate", parameters, (error, answer) => {
      stopWatching();
      unsettled.delete(kept);
      if (error) reject(error);
      else resolve(answer);
    });
  });
}

// The inspector answers with a handle. In an array, a promise that it stands for stays a promise.
async function valueOf({ objectId, value, unserializableValue }) {
  const name = `__value${Math.random()}`;
  const global = (await post("Runtime.evaluate", { expression: "this", objectGroup: "cell" })).result;
  await post("Runtime.callFunctionOn", {
    objectId: global.objectId,
    functionDeclaration: "function (name, value) { this[name] = [value] }",
    arguments: [{ value: name }, { objectId, value, unserializableValue }],
  });
  const found = globalThis[name];
  delete globalThis[name];
  return found;
}

function withoutTypes(code) {
  try {
    try {
      return stripTypeScriptTypes(code); // This mode keeps the lines' numbers, but knows no enums.
    } catch {
      return stripTypeScriptTypes(code, { mode: "transform" });
    }
  } catch (cause) {
    const error = Object.assign(new Error(cause.message), { name: "TypeScriptCompilerError" });
    throw Object.assign(error, { stack: cause.stack });
  }
}

async function evaluate({ code, count }) {
  const isTyped = language === "typescript";
  const script = asScript(isTyped ? withoutTypes(code) : code, { mayImportTypes: isTyped });
  const { result, exceptionDetails } = await runScript(`${script}\n//# sourceURL=cell-${count}`);
  const [value] = await valueOf(exceptionDetails?.exception ?? result);
  if (!exceptionDetails) return value;
  if (value instanceof SyntaxError && !/\n +at .*cell-/.test(value.stack)) {
    value.stack += `\n    at cell-${count}:${exceptionDetails.lineNumber + 1}`;
  }
  throw value;
}

function asJson(value) {
  if (!Array.isArray(value) && Object.getPrototypeOf(value ?? 0) !== Object.prototype) return undefined;
  try {
    const text = JSON.stringify(value);
    return text.length <= MAX_JSON_CHARS ? JSON.parse(text) : undefined;
  } catch {
    return undefined; // It has a cycle or a BigInt.
  }
}

async function formatsOf(value) {
  if (typeof value?.[DISPLAY] === "function") return value[DISPLAY]();
  return plainFormatsOf(value);
}

function plainFormatsOf(value) {
  const text = typeof value === "string" ? value : util.inspect(value, { depth: 4 });
  return { "text/plain": text, "application/json": asJson(value) };
}

function display(value, mimeType) {
  const content = value instanceof Uint8Array ? Buffer.from(value).toString("base64") : value;
  report({ type: "display_data", data: mimeType ? { [mimeType]: content } : plainFormatsOf(value) });
}

function errorReport(error) {
  if (!(error instanceof Error)) {
    const text = plainFormatsOf(error)["text/plain"];
    return { type: "error", ename: "Error", evalue: text, traceback: [`Uncaught ${text}`] };
  }
  const isOurs = (line) => /^ +at /.test(line) && (line.includes(__dirname) || /\bnode:|<anonymous>\)$/.test(line));
  const traceback = String(error.stack).split("\n").filter((line) => !isOurs(line));
  return { type: "error", ename: String(error.name), evalue: String(error.message), traceback };
}

async function outcomeOf(cell) {
  try {
    const value = await evaluate(cell);
    if (value === undefined) return undefined;
    const data = JSON.parse(JSON.stringify({ ...(await formatsOf(value)) }));
    return { type: "execute_result", data };
  } catch (error) {
    return error?.code === "ERR_INSPECTOR_COMMAND" ? INTERRUPTED : errorReport(error);
  }
}

function run(cell) {
  const replaced = Object.keys(cell.variables).map((name) => [name, process.env[name]]);
  Object.assign(process.env, cell.variables);
  Atomics.store(runningCount, 0, cell.count);
  const owner = { isInterrupted: false };
  const end = (count, outcome) => {
    if (count !== cell.count || Atomics.compareExchange(runningCount, 0, count, 0) !== count) return;
    owner.isInterrupted = outcome === INTERRUPTED;
    for (const [name, value] of replaced) {
      if (value === undefined) delete process.env[name];
      else process.env[name] = value;
    }
    session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
    if (outcome) report(outcome);
    report({ type: "idle" });
  };
  endCell = end;
  // A turn later, so that what the cell has left for this one, such as a rejection, is still its output.
  runAs(owner, () => outcomeOf(cell)).then((outcome) => setImmediate(end, cell.count, outcome));
}

function main() {
  if (language === "typescript" && !stripTypeScriptTypes) {
    const needed = "an official build of Node.js 22.13 or newer";
    report({ refusal: `TypeScript needs ${needed}, and the sandbox has ${process.version}` });
    return;
  }
  [process.stdout, process.stderr].forEach(writeDirectly);
  process.on("SIGINT", () => {}); // It is for the cell's child processes.
  process.on("uncaughtException", (error) => warn(errorReport(error).traceback.join("\n")));
  process.removeAllListeners("warning").on("warning", (warning) => {
    if (warning.name !== "ExperimentalWarning") warn(`${warning.name}: ${warning.message}`);
  });
  // The global one also hands all that it prints to the inspector, which keeps it.
  const { Console } = globalThis.console;
  globalThis.console = Object.assign(new Console(process.stdout, process.stderr), { Console });
  const cellModule = { exports: {} };
  Object.assign(globalThis, { display, require: requireModule, module: cellModule, ...cellModule });
  Object.assign(globalThis, { __dirname: process.cwd(), __filename: path.resolve("cell") });
  Object.defineProperty(globalThis, IMPORT, { value: importModule });
  watchTimers();
  session.connect();

  const watcher = new Worker(path.join(__dirname, "node_interrupts.cjs"), {
    workerData: { interrupts, runningCount },
  });
  watcher.on("message", (count) => endCell(count, INTERRUPTED));
  watcher.on("online", () => report({}));
  readline
    .createInterface({ input: new net.Socket({ fd: cells, writable: false }) })
    .on("line", (line) => setImmediate(run, JSON.parse(line)))
    .on("close", () => process.exit());
}

main();
