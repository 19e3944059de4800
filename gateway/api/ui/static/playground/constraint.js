// A grammar, a schema or a list of tools from the editor: how it is sent, and where in it an error lies.

import { ApiError } from "../shared/api.js";
import { offsetOfLine, scanJson } from "./locate.js";

const SCHEMA_FAULTS = ["invalid_schema", "unsatisfiable_schema", "unsupported_schema"];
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

/** The offset in the constraint of what `error` objects to, or undefined if the fault is elsewhere. */
export function placeOf(error, { kind, text }) {
  if (kind === "tools") return error.offset; // a pointer is into one tool's parameters
  if (error.line) return offsetOfLine(text, error.line, error.column);
  if (SCHEMA_FAULTS.includes(error.code) && typeof error.pointer === "string") return scanJson(text, error.pointer).offset;
  return error.offset;
}
