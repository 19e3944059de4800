// Finds the place in a text that an error speaks of. An offset is in UTF-16 units, as a textarea's is.

const MAX_DEPTH = 500;
const BLANK = /[ \t\r\n]*/y;
const SCALAR = /true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?/y;
const STRING_PIECE = /[^"\\\0-\x1f]+|\\(?:["\\/bfnrt]|u[\da-fA-F]{4})/y;

/** The gateway counts code points from zero, and this counts on from the offset `start`. */
export function offsetOfPosition(text, position, start = 0) {
  let offset = start;
  for (let left = position; left > 0 && offset < text.length; left--) offset += characterAt(text, offset).length;
  return offset;
}

export function offsetOfLine(text, line, column) {
  const start = text.split("\n", line - 1).reduce((offset, each) => offset + each.length + 1, 0);
  return offsetOfPosition(text, column - 1, start);
}

export function characterAt(text, offset) {
  return offset < text.length ? String.fromCodePoint(text.codePointAt(offset)) : "";
}

/**
 * `{offset, problem}` for text that is not JSON. Otherwise `{offset}` of the member that `pointer`
 * names, or of the nearest one around it. `JSON.parse` tells neither place.
 */
export function scanJson(text, pointer = "") {
  const path = pointer.split("/").slice(1).map((step) => step.replaceAll("~1", "/").replaceAll("~0", "~"));
  let at = 0;
  let offset = 0;

  function skip(pattern) {
    pattern.lastIndex = at;
    const found = pattern.test(text);
    if (found) at = pattern.lastIndex;
    return found;
  }

  function take(mark) {
    skip(BLANK);
    if (text[at] !== mark) return false;
    at++;
    return true;
  }

  function fail(expected) {
    throw new SyntaxError(`expected ${expected}`);
  }

  function restOfString() {
    while (skip(STRING_PIECE));
    if (text[at] !== '"') fail(text[at] === "\\" ? "an escape that JSON has" : "a closing quote");
    at++;
  }

  function name() {
    const start = at;
    if (!take('"')) fail("a name in double quotes");
    restOfString();
    const read = JSON.parse(text.slice(start, at));
    if (!take(":")) fail("a colon");
    return read;
  }

  function members(close, depth, onPath) {
    if (depth >= MAX_DEPTH) fail(`at most ${MAX_DEPTH} levels of nesting`);
    if (take(close)) return;
    let index = 0;
    do {
      skip(BLANK);
      const start = at;
      const step = close === "}" ? name() : String(index++);
      const wanted = onPath && step === path[depth];
      if (wanted) offset = start;
      value(depth + 1, wanted);
    } while (take(","));
    if (!take(close)) fail(`a comma or ${close}`);
  }

  function value(depth, onPath) {
    if (take("{")) members("}", depth, onPath);
    else if (take("[")) members("]", depth, onPath);
    else if (take('"')) restOfString();
    else if (!skip(SCALAR)) fail("a value");
  }

  try {
    skip(BLANK);
    offset = at;
    value(0, true);
    skip(BLANK);
    if (at < text.length) fail("the end of the text");
    return { offset };
  } catch (error) {
    return { offset: at, problem: error.message };
  }
}
