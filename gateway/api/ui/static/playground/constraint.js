// A grammar, a schema or a list of tools from the editor: how it is sent, and where in it an error lies.

import { ApiError } from "../shared/api.js";
import { offsetOfLine, scanJson } from "./locate.js";

const TOOL = /^tools\[(\d+)\](.*)/; // an error's `param`
const AS_JSON = {
  schema: { field: "json_schema", code: "invalid_schema", subject: "The schema is" },
  tools: { field: "tools", code: "invalid_request", subject: "The tools are" },
};

/** The JSON text of a request with `fields` and the constraint. A blank constraint is none. */
export function requestBody({ kind, text }, fields) {
  if (!text.trim()) return JSON.stringify(fields);
  if (kind === "grammar") return JSON.stringify({ ...fields, grammar: text });
  const { offset, problem } = scanJson(text);
  const { field, code, subject } = AS_JSON[kind];
  if (problem) throw new ApiError({ message: `${subject} not JSON: ${problem}.`, code, offset });
  // Sent as it was typed: a trip through JavaScript would round big integers and reorder numeric names.
  return `${JSON.stringify(fields).slice(0, -1)},"${field}":${text}}`;
}

/** The tools that a constraint lists, if it is such a list. */
export function toolsOf({ kind, text }) {
  const tools = kind === "tools" && !scanJson(text).problem && JSON.parse(text);
  return Array.isArray(tools) ? tools : [];
}

/** Whether it has the outline that every API needs, whatever the gateway makes of the rest. */
export function isWellFormed(constraint) {
  const { kind, text } = constraint;
  if (kind === "grammar" || !text.trim()) return true;
  const tools = toolsOf(constraint);
  return kind === "schema" ? !scanJson(text).problem : tools.length > 0 && tools.every((tool) => tool?.function);
}

/** The name of the tool that `error` is about, if it is about one. */
export const toolOf = (error, constraint) => toolsOf(constraint)[TOOL.exec(error.param)?.[1]]?.function?.name;

/** The offset in the constraint of what an error or a warning objects to, or undefined if the fault is elsewhere. */
export function placeOf({ code, param, line, column, pointer, offset }, { kind, text }) {
  if (line) return offsetOfLine(text, line, column);
  if (code === "output_violates_schema") return undefined; // its pointer is into the answer
  const [, place, fields] = (kind === "tools" && TOOL.exec(param)) || [];
  if (place) return scanJson(text, `/${place}${fields.replaceAll(".", "/")}${pointer ?? ""}`).offset;
  return typeof pointer === "string" ? scanJson(text, pointer).offset : offset;
}
