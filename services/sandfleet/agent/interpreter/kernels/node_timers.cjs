// Ends the timers of an interrupted cell, and with them its loops that sleep.
// AsyncLocalStorage could tell whose they are, but with it Node dies when an interrupt cuts a callback short.
"use strict";

const { promiseHooks } = require("node:v8");

const { clearTimeout, Error } = globalThis;
const owners = new WeakMap(); // By promise.
let current;

function runAs(owner, action) {
  current = owner;
  try {
    return action();
  } finally {
    current = undefined;
  }
}

// A library's timer is left alone, since later cells may depend on it.
function apply(setTimer, _, [callback, ...rest]) {
  const [owner, call] = [current, {}];
  Error.captureStackTrace(call, apply);
  if (!owner || typeof callback !== "function" || !/^.*\n.*\bcell-\d+:/.test(call.stack)) {
    return setTimer(callback, ...rest);
  }
  return setTimer(function (...values) {
    if (owner.isInterrupted) clearTimeout(this);
    else runAs(owner, () => callback.apply(this, values));
  }, ...rest);
}

function watchTimers() {
  promiseHooks.createHook({
    init: (promise) => current && owners.set(promise, current),
    before: (promise) => (current = owners.get(promise)),
    after: () => (current = undefined),
  });
  for (const name of ["setTimeout", "setInterval"]) globalThis[name] = new Proxy(globalThis[name], { apply });
}

module.exports = { runAs, watchTimers };
