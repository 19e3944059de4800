// Wires the console: polls the gateway, and hands each answer to the part that shows it.

import { actions } from "./overview/actions.js";
import { requestJson, storedKey } from "./shared/api.js";
import { chat } from "./chat/chat.js";
import { showDisk } from "./overview/cache.js";
import "./shared/dialogs.js";
import { byId, focusIsWithin } from "./shared/dom.js";
import { showEvents } from "./overview/events.js";
import { moment } from "./shared/format.js";
import { showHealth, showState } from "./overview/health.js";
import { keyForm } from "./shared/key.js";
import { logs } from "./overview/logs.js";
import { manage } from "./manage/manage.js";
import { showMemory } from "./overview/memory.js";
import { showModels } from "./overview/models.js";
import { showNodes } from "./overview/nodes.js";
import { playground } from "./playground/playground.js";
import { isRefusal, poll } from "./shared/poll.js";
import { watchRequests } from "./overview/requests.js";
import { reviewToast, showWarning } from "./shared/toast.js";
import { watchTraffic } from "./overview/traffic.js";
import { watchUsage } from "./overview/usage.js";

const main = document.querySelector("main");
const key = keyForm(start);
const constraints = playground();
const conversation = chat(constraints.constraint);
const trials = [constraints, conversation]; // the views in which a model is tried
let session = new AbortController();

/** Starts over, so that nothing which was fetched or begun with an earlier key stays. */
async function start({ forgotten = false, signedIn = false } = {}) {
  session.abort();
  session = new AbortController();
  const { signal } = session;
  for (const each of trials) each.reset(forgotten);
  for (const part of document.querySelectorAll("[data-private]")) part.replaceChildren();
  main.hidden = byId("welcome").hidden = true;
  showState("idle", "Connecting");
  // Finding that out by a refusal would list one at each visit.
  const locked = !storedKey.get() && (await requestJson("ui/access", { signal }).catch(() => ({}))).needs_key;
  if (signal.aborted) return;
  if (locked) requireKey();
  else watch(signal, signedIn);
}

function watch(signal, signedIn) {
  let caller, requests, showManage, heard, started;

  function onData(status) {
    heard = new Date();
    // A reload of the config can change what a key may see.
    if (caller && JSON.stringify(status.caller) !== JSON.stringify(caller)) return start();
    main.hidden = false;
    if (!caller) {
      caller = status.caller;
      requests = watchRequests(caller, signal);
      watchTraffic(caller, signal);
      watchUsage(signal);
      showManage = manage(status, signal, { refresh, signIn: key.use, chatWith: conversation.choose });
      if (signedIn && focusIsWithin(byId("key-form"), main)) focusView();
    }
    if (status.started > started) {
      showWarning(`The gateway restarted at ${moment(new Date(status.started * 1000))}`, "Its charts and its lists of requests and refusals begin there.");
    }
    started = Math.max(started ?? 0, status.started); // several fronts may take turns to answer
    reviewToast(status);
    showManage(status);
    showHealth(status);
    showModels(status, pending);
    showMemory(status);
    showDisk(status);
    showNodes(status);
    showEvents(status);
    requests.offerFilters(status);
    for (const each of trials) each.offerModels(status.models);
  }

  function onError(error) {
    if (!isRefusal(error)) {
      const old = heard ? ` What is shown is old, from ${heard.toLocaleTimeString()}.` : "";
      return showState("bad", "Unreachable", `${error.message}${old} Trying again.`);
    }
    session.abort();
    main.hidden = true;
    if (error.status === 403) showState("bad", "Refused", `The gateway refused this page: ${error.message}.`);
    else if (storedKey.get()) key.drop(error);
    else requireKey();
  }

  const refresh = poll(() => "status", { everyMs: 1000, signal, onData, onError });
  const pending = actions(signal, refresh);
  logs(signal);
}

function requireKey() {
  showState("warn", "Needs a key");
  key.require();
}

function showView() {
  const links = [...document.querySelectorAll("nav a")];
  const { hash: wanted } = links.find(({ hash }) => hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link.hash === wanted ? "page" : null;
    document.querySelector(link.hash).hidden = link.hash !== wanted;
  }
  window.scrollTo(0, 0);
}

/** On its first field, unless that would slide a touch screen's keyboard over the view. */
function focusView() {
  const view = main.querySelector(".view:not([hidden])");
  view.focus({ preventScroll: true });
  if (!matchMedia("(pointer: coarse)").matches) view.querySelector("[data-first]")?.focus();
}

window.addEventListener("hashchange", () => {
  showView();
  focusView();
});
showView();
start();
