// What the playground's fields hold for each kind of constraint. It outlives a reload of the tab.

import { storedJson } from "../shared/api.js";

const VERSION = 1;
const kept = storedJson(`drafts ${VERSION}`);
const EXAMPLES = {
  kind: "grammar",
  limit: 512,
  grammar: {
    text: `root  ::= piece " to " file rank
piece ::= "pawn" | "knight" | "bishop" | "queen"
file  ::= [a-h]
rank  ::= [1-8]`,
    samples: ["knight to f3"],
    prompt: "Name a chess move.",
  },
  schema: {
    text: `{
  "type": "object",
  "properties": {
    "city": {"type": "string", "maxLength": 20},
    "coastal": {"type": "boolean"}
  },
  "required": ["city", "coastal"],
  "additionalProperties": false
}`,
    samples: ['{"city": "Lisbon", "coastal": true}'],
    prompt: "Describe the capital of France in JSON.",
  },
  tools: {
    text: `[{
  "type": "function",
  "function": {
    "name": "weather",
    "description": "The weather in a city now",
    "parameters": {
      "type": "object",
      "properties": {"city": {"type": "string"}},
      "required": ["city"]
    }
  }
}]`,
    samples: [],
    prompt: "Do I need an umbrella in Oslo?",
  },
};

export const loadDrafts = () => ({ ...EXAMPLES, ...kept.get() });
export const saveDrafts = kept.set;
export const forgetDrafts = kept.clear;
