// `require` and `import` for cells. They look from the working directory, and then among global packages.
"use strict";

const fs = require("node:fs");
const Module = require("node:module");
const path = require("node:path");
const process = require("node:process");
const { pathToFileURL } = require("node:url");

function globalFolders() {
  const { NPM_CONFIG_PREFIX, npm_config_prefix, NODE_PATH = "" } = process.env;
  const prefixes = [NPM_CONFIG_PREFIX, npm_config_prefix, path.resolve(process.execPath, "../..")];
  const folders = prefixes.filter(Boolean).map((prefix) => path.join(prefix, "lib", "node_modules"));
  return [...folders, ...NODE_PATH.split(path.delimiter).filter(Boolean)];
}

// A file from which Node finds the specifier. Node is never asked for a package that is not there, since it
// would remember that the package.json was missing, even after an install.
function importerFor(specifier, code) {
  const here = path.resolve("cell");
  if (Module.isBuiltin(specifier) || /^([./#]|\w+:)/.test(specifier)) return here;
  const name = specifier.split("/", specifier.startsWith("@") ? 2 : 1).join("/");
  const folders = [...Module.createRequire(here).resolve.paths(name), ...globalFolders()];
  const folder = folders.find((each) => fs.existsSync(path.join(each, name)));
  if (folder) return path.join(folder, "..", "cell");
  throw Object.assign(new Error(`Cannot find module '${specifier}'`), { code });
}

function requireFor(specifier) {
  return Module.createRequire(importerFor(specifier, "MODULE_NOT_FOUND"));
}

function requireModule(specifier) {
  return requireFor(specifier)(specifier);
}
requireModule.resolve = (specifier, options) => requireFor(specifier).resolve(specifier, options);
requireModule.cache = require.cache;
Object.defineProperty(requireModule, "main", { get: () => globalThis.module });

// With `bindings`, it gives those exports alone, and finds those of a CommonJS module that Node cannot see.
async function importModule(specifier, options, bindings) {
  const importer = new Module(importerFor(String(specifier), "ERR_MODULE_NOT_FOUND"));
  importer._compile("module.exports = (name, options) => import(name, options)", importer.id);
  const namespace = await importer.exports(specifier, options);
  if (!bindings) return namespace;
  const entries = bindings.names.map((name) => {
    if (name === "*") return [name, namespace];
    const holder = [namespace, Object(namespace.default)].find((each) => name in each);
    if (holder || bindings.mayBeTypes) return [name, holder?.[name]];
    throw new SyntaxError(`The module '${specifier}' has no export named '${name}'`);
  });
  return Object.fromEntries(entries);
}
importModule.meta = { url: pathToFileURL("cell").href, dirname: process.cwd(), filename: path.resolve("cell") };

module.exports = { importModule, requireModule };
