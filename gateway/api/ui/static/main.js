// Wires the page: polls the gateway, and hands each answer to the part that shows it.

import { badge, byId, patch } from "./dom.js";
import { showEvents } from "./events.js";
import { showFleet } from "./fleet.js";
import { keyForm } from "./key.js";
import { playground } from "./playground.js";
import { isRefusal, poll } from "./poll.js";
import { watchTraffic } from "./traffic.js";

const main = document.querySelector("main");
const key = keyForm(watch);
const { offerModels } = playground();
let watching = new AbortController();

/** Starts over, so that nothing which was fetched with an earlier key is shown. */
function watch() {
  watching.abort();
  watching = new AbortController();
  const { signal } = watching;
  let traffic;
  main.hidden = true;
  showHealth("idle", "Connecting");
  poll("status", {
    everyMs: 1000,
    signal,
    onText(text) {
      showStatus(JSON.parse(text));
      traffic ??= watchTraffic(signal);
    },
    onError: showFailure,
  });
}

function showStatus(status) {
  const front = status.role === "front";
  const noNode = front && !status.nodes.some((node) => node.state === "ready");
  if (status.draining) showHealth("warn", "Draining");
  else if (noNode) showHealth("warn", "Waiting for nodes");
  else if (status.ready) showHealth("good", "Ready");
  else showHealth("warn", front ? "Starting" : "Loading models");
  showFleet(status);
  showEvents(status.events);
  offerModels(status.models);
  main.hidden = false;
}

function showFailure(error) {
  if (!isRefusal(error)) {
    showHealth("bad", "Unreachable", `No status from the gateway (${error.message}). What is shown is old; trying again.`);
    return;
  }
  watching.abort();
  main.hidden = true;
  if (error.status === 401) {
    showHealth("warn", "Needs a key");
    key.ask();
  } else {
    showHealth("bad", "Refused", `The gateway refused this page: ${error.message}.`);
  }
}

function showHealth(tone, state, outage = "") {
  patch(byId("health"), badge(tone, state));
  patch(byId("outage"), outage);
  byId("outage").hidden = !outage;
  main.classList.toggle("stale", Boolean(outage));
}

watch();
