// Turns a cell with `import` and `export` into a script, with each line where it was.
// Patterns find the candidates, and V8's parser says which of them are code, and not text or a comment.
"use strict";

const vm = require("node:vm");

const IMPORT = "__importModule";
const COMMENT = String.raw`//.*|/\*[^]*?\*/`;
const STRING = String.raw`"[^"\n]*"|'[^'\n]*'`;
const BRACES = String.raw`\{[^{}]*\}`;
const NAME = String.raw`[\p{ID_Continue}$]+`;
const CLAUSE = String.raw`(?:${NAME}\s*,\s*)?(?:${BRACES}|\*\s*as\s+${NAME})|${NAME}`;
const STATEMENT = new RegExp(
  String.raw`\bimport\b\s*(?:(?<clause>${CLAUSE})\s*from\s*)?(?<source>${STRING})` +
    String.raw`(?:\s*with\s*(?<attributes>${BRACES}))?` +
    String.raw`|\bexport\b\s*(?:(?<list>${BRACES})|default\b|(?=(?:const|let|var|function|class|async)\b))`,
  "gu",
);
const CALL = /(?<![\w$.#])import(?=\s*(?:\(|\.meta\b))(?<meta>\.meta)?/g;

function compiles(code) {
  try {
    new vm.Script(`(async () => {${code}\n})`);
    return true;
  } catch {
    return false;
  }
}

// Pairs of an export's name and the variable that gets it.
function bindingsOf(clause) {
  const [outside, inside = ""] = clause.replace(new RegExp(COMMENT, "g"), "").split(/[{}]/);
  const parts = (list) => list.split(",").map((part) => part.trim()).filter(Boolean);
  const pair = (part) => part.split(/(?<=\*)\s*as\s+|\s+as\s+/);
  return [
    ...parts(outside).map((part) => (part.startsWith("*") ? pair(part) : ["default", part])),
    ...parts(inside).map((part) => [pair(part)[0].replace(/["']/g, ""), pair(part).at(-1)]),
  ];
}

function declarationFor({ clause = "", source, attributes = "{}" }, mayBeTypes) {
  const pairs = bindingsOf(clause);
  const pattern = pairs.map(([name, variable]) => `${JSON.stringify(name)}: ${variable}`).join(", ");
  const bindings = JSON.stringify({ names: pairs.map(([name]) => name), mayBeTypes });
  const options = `{ with: ${attributes.replaceAll("\n", " ")} }`;
  return `const { ${pattern} } = await ${IMPORT}(${source}, ${options}, ${bindings});`;
}

function withoutStatements(code, mayBeTypes) {
  let [done, position] = ["", 0];
  for (const match of code.matchAll(STATEMENT)) {
    const before = done + code.slice(position, match.index);
    if (!compiles(`${before};{\n}`)) continue; // A comment on this line would swallow the first brace.
    const replacement = match.groups.source ? declarationFor(match.groups, mayBeTypes) : ";";
    done = before + replacement + match[0].replace(/[^\n]/g, "");
    position = match.index + match[0].length;
  }
  return done + code.slice(position);
}

function withoutCalls(code) {
  const matches = [...code.matchAll(CALL)].reverse();
  const splice = (text, match, word) => text.slice(0, match.index) + word + text.slice(match.index + match[0].length);
  // A script may not say `import.meta`, so the trials are made on a copy that does not.
  const trial = code.replace(CALL, (text) => text.replace(".", "_"));
  for (const match of matches) {
    const isCode = !compiles(splice(trial, match, "@")) && compiles(splice(trial, match, "a.b"));
    if (isCode) code = splice(code, match, match.groups.meta ? `${IMPORT}.meta` : IMPORT);
  }
  return code;
}

function asScript(code, { mayImportTypes }) {
  return withoutCalls(withoutStatements(code.replace(/^#!/, "//"), mayImportTypes));
}

module.exports = { IMPORT, asScript };
