// Live updates, forms, theme and keys. The pages work without this script; it only saves reloading them.
"use strict";

const root = document.documentElement;
const THEME = "queuety-theme";
const FIELDS = "input, textarea, select";
const CONTROLS = `a, button, summary, ${FIELDS}`;

// Live updates: fetch the page again and change only what differs, so that no node is needlessly replaced.

let paused = false;
let timer = 0;
let latest = 0;
let held = false;

function isInUse(node) {
  if (!(node instanceof Element)) return false;
  const typedIn = [...node.querySelectorAll("textarea")].some((field) => field.value && field.checkVisibility());
  return typedIn || node.contains(document.activeElement);
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

function copyAttributes(node, fresh) {
  for (const { name } of [...node.attributes]) {
    if (name !== "open" && !fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
}

// `how.keep` leaves controls that are gone in their places, and `how.still` also adds and reorders nothing.
function morph(node, fresh, how) {
  if (!(node instanceof Element)) {
    if (node.data !== fresh.data && !isSelected(node)) node.data = fresh.data;
    return;
  }
  // An open dialog is not touched, or a choice made in it could come to mean something else.
  if (node.matches("[data-own], :popover-open") || (node === document.activeElement && node.matches(FIELDS))) return;
  const follows = node.hasAttribute("data-follow") && node.scrollTop + node.clientHeight >= node.scrollHeight - 4;
  copyAttributes(node, fresh);
  morphChildren(node, fresh, how);
  if (follows) node.scrollTop = node.scrollHeight;
}

// Children pair up by id, or else by their order among those of the same tag.
function keyed(parent) {
  const seen = new Map();
  return new Map(
    [...parent.childNodes].map((child) => {
      const kind = `${child.nodeName} ${child.getAttribute?.("id") ?? ""}`;
      seen.set(kind, (seen.get(kind) ?? 0) + 1);
      return [`${kind} ${seen.get(kind)}`, child];
    }),
  );
}

function morphChildren(parent, fresh, how) {
  const [old, wanted] = [keyed(parent), keyed(fresh)];
  // Each section of the page stands or falls alone, so that one which has to wait holds back no other.
  const change = how.keep && parent.id === "main" ? unlessItMoves : (apply) => (apply(), true);
  for (const [key, child] of old) {
    if (wanted.has(key)) continue;
    // What someone is working in or aiming at stays, marked as out of date.
    const stays = isInUse(child) || (how.keep && hasControls(child));
    if (stays || !change(() => child.remove())) markGone(child);
  }
  // Moving a node drops its focus, so those in use stay put and the others are placed around them.
  let previous = null;
  for (const [key, next] of wanted) {
    // A copy, because a change that is undone is tried again.
    const child = old.get(key) ?? next.cloneNode(true);
    const place = () => (previous ? previous.nextSibling : parent.firstChild);
    const isNew = !old.has(key);
    while (place()?.classList?.contains("gone") && place() !== child) previous = place();
    if (child !== place() && (isNew || !isInUse(child))) {
      if (how.still && hasControls(child)) held = true;
      else change(() => parent.insertBefore(child, place()));
    }
    if (!isNew && !change(() => morph(child, next, how))) change(() => morph(child, next, { ...how, still: true }));
    if (child.parentNode) previous = child;
  }
}

// No row keeps figures that have ceased to be true. Its template says what is true once it is no longer listed, and
// the style sheet blanks the figures of a row that has none.
function markGone(node) {
  node.classList?.add("gone");
  for (const template of node.querySelectorAll?.("tr > template") ?? []) {
    template.parentNode.classList.add("settled");
    morphChildren(template.parentNode, template.content, {});
  }
}

function hasControls(node) {
  return node instanceof Element && (node.matches(CONTROLS) || node.querySelector(CONTROLS) !== null);
}

// Makes a change, and takes it back before it is painted if it moved anything that can be clicked.
function unlessItMoves(apply) {
  const observer = new MutationObserver(() => {});
  const controls = [...document.querySelectorAll(CONTROLS)].filter((each) => each.checkVisibility());
  const places = controls.map((each) => each.getBoundingClientRect());
  observer.observe(document.body, { subtree: true, childList: true, attributeOldValue: true, characterDataOldValue: true });
  apply();
  const changes = observer.takeRecords();
  observer.disconnect();
  const moved = controls.some((each, at) => {
    const now = each.getBoundingClientRect();
    return Math.abs(now.x - places[at].x) > 1 || Math.abs(now.y - places[at].y) > 1;
  });
  if (!moved) return true;
  for (const { type, target, attributeName, oldValue, addedNodes, removedNodes, nextSibling } of changes.reverse()) {
    if (type === "characterData") target.data = oldValue;
    else if (type === "attributes" && oldValue === null) target.removeAttribute(attributeName);
    else if (type === "attributes") target.setAttribute(attributeName, oldValue);
    for (const node of addedNodes) node.remove();
    for (const node of removedNodes) target.insertBefore(node, nextSibling);
  }
  held = true;
  return false;
}

function show(fresh, asked) {
  // A finger gives no warning of where it will land, so on a touch screen someone is always aiming.
  const keep = !asked && (root.matches(":hover") || matchMedia("(hover: none)").matches);
  held = false;
  morph(document.body, fresh, { keep });
  document.getElementById("updates").hidden = !(held || (keep && document.querySelector(".gone")));
}

function showState(state) {
  const button = document.getElementById("live");
  button.textContent = state;
  button.dataset.state = state.toLowerCase();
  const notice = document.getElementById("signed-out");
  notice.hidden = state !== "Signed out";
  notice.querySelector("a").href = location.pathname + location.search;
}

// The host's sign-in answers in our place: with a refusal, a redirect or a page of its own.
const isTurnedAway = (response) => response.type === "opaqueredirect" || [401, 403].includes(response.status);

async function refresh(asked = false) {
  clearTimeout(timer);
  const turn = ++latest;
  const began = performance.now();
  try {
    const response = await fetch(location.href, { redirect: "manual", signal: AbortSignal.timeout(30000) });
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    if (turn !== latest) return;
    if (isTurnedAway(response) || (response.ok && !fresh.body.dataset.every)) showState("Signed out");
    else if (!response.ok && response.status !== 404) showState("Offline");
    else {
      // Not in the middle of a click.
      if (asked || !document.querySelector("main :active")) show(fresh.body, asked || !response.ok);
      showState(paused ? "Paused" : "Live");
    }
  } catch {
    if (turn !== latest) return;
    showState("Offline");
  }
  schedule(performance.now() - began);
}

function schedule(took = 0) {
  const every = 1000 * document.body.dataset.every;
  // A slow answer lengthens the pause, so that open tabs never keep a struggling database busy.
  if (every && !paused && !document.hidden) timer = setTimeout(refresh, Math.max(every, Math.min(4 * took, 30000)));
}

function restart() {
  clearTimeout(timer);
  latest += 1;
  if (Number(document.body.dataset.every) && !paused && !document.hidden) refresh();
}

// Forms: a refusal appears beside the form and keeps what was typed.

const sending = new WeakSet();

async function send(form, submitter) {
  const refusal = form.querySelector(".refusal");
  const response = await fetch(submitter?.getAttribute("formaction") ?? form.getAttribute("action"), {
    method: "POST",
    headers: { Accept: "text/plain" },
    body: new URLSearchParams(new FormData(form)),
    redirect: "manual",
  }).catch(() => null);
  if (!response) {
    refusal.textContent = "No answer came. Check whether it went through before you try again.";
    return;
  }
  const text = await response.text();
  const isOurs = response.headers.get("content-type")?.startsWith("text/plain");
  if (isTurnedAway(response) || (response.ok && !isOurs)) {
    refusal.textContent = "Nothing was changed. Sign in again, or ask for the operator's role.";
    return;
  }
  refusal.textContent = response.ok ? "" : text;
  if (!response.ok) return;
  if (text !== location.pathname) return location.assign(text);
  form.reset();
  // The server acts once on a ticket. It is kept until the action is known to be done, so trying again is safe.
  form.elements.ticket.value = crypto.getRandomValues(new Uint32Array(4)).join("-");
  if (form.popover) form.hidePopover();
  const gate = form.closest(".gate");
  if (gate) {
    gate.classList.add("answered");
    gate.toggleAttribute("data-own", true);
    for (const field of form.elements) field.disabled = true;
  }
  // A second Enter must find nothing to press, and a control that the action did away with must not linger.
  document.getElementById("main").focus({ preventScroll: true });
  await refresh();
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (sending.has(form)) return;
  sending.add(form);
  form.ariaBusy = "true";
  send(form, event.submitter).finally(() => {
    sending.delete(form);
    form.ariaBusy = null;
  });
});

// One gesture, one action. The second half of a double click lands on whatever the first half put there: the page
// under a closed dialog, or another page. Only a new aim, new typing or a pause makes it a new choice.

const CLICK = "queuety-click";
const SLOWEST_DOUBLE_CLICK = 2000;
const forgetClick = () => sessionStorage.removeItem(CLICK);

document.addEventListener(
  "click",
  (event) => {
    const control = event.target.closest("a, main button, #updates");
    if (!control || !event.detail) return;
    const last = JSON.parse(sessionStorage.getItem(CLICK));
    const click = { x: event.clientX, y: event.clientY, at: Date.now(), link: control.matches("a") };
    const again = last && click.at - last.at < SLOWEST_DOUBLE_CLICK && Math.hypot(click.x - last.x, click.y - last.y) < 10;
    // Links change nothing, and paging is one link clicked over and over.
    if (again && !(last.link && click.link)) {
      event.preventDefault();
      event.stopPropagation();
      click.link = false;
    }
    sessionStorage.setItem(CLICK, JSON.stringify(click));
  },
  true,
);
for (const type of ["input", "wheel"]) document.addEventListener(type, forgetClick, { passive: true });
if (!document.referrer || performance.getEntriesByType("navigation")[0]?.type !== "navigate") forgetClick();

document.addEventListener("keydown", (event) => {
  const { key, repeat, target } = event;
  if (key !== "Enter" && key !== " ") return;
  const typing = target.matches(key === " " ? "textarea, input:not([type=checkbox])" : "textarea");
  // Opening a dialog puts the focus in it. Enter sends a form only from its button, or from a field that was filled in.
  const unfilled = target.matches("[method=post] :is(select, input)") && (!target.value || target.matches("select, [type=checkbox]"));
  if ((repeat && !typing && target.matches(CONTROLS)) || (key === "Enter" && unfilled)) event.preventDefault();
});

// Theme and keys.

function switchTheme() {
  const shown = root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  root.dataset.theme = shown === "dark" ? "light" : "dark";
  localStorage.setItem(THEME, root.dataset.theme);
}

function moveBy(step) {
  const rows = [...document.querySelectorAll("[data-row]")];
  const at = rows.indexOf(document.activeElement);
  rows[at < 0 ? 0 : at + step]?.focus();
}

const KEYS = new Map([
  ["j", () => moveBy(1)],
  ["k", () => moveBy(-1)],
  ["t", switchTheme],
  ["u", () => refresh(true)],
  ["/", () => document.getElementById("find").focus()],
  ["?", () => document.getElementById("keys").togglePopover()],
]);
let lastKey = "";

document.addEventListener("keydown", (event) => {
  const going = lastKey === "g";
  lastKey = "";
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest(`${FIELDS}, form.dialog`)) return;
  lastKey = event.key;
  const link = going && [...document.querySelectorAll("[data-go]")].find((each) => each.dataset.go === event.key);
  const action = link ? () => link.click() : KEYS.get(event.key);
  if (!action) return;
  event.preventDefault();
  action();
});

document.addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme").addEventListener("click", switchTheme);
  document.getElementById("updates").addEventListener("click", () => refresh(true));
  document.getElementById("live").addEventListener("click", () => {
    paused = !paused;
    showState(paused ? "Paused" : "Live");
    restart();
  });
  for (const stream of document.querySelectorAll("[data-follow]")) stream.scrollTop = stream.scrollHeight;
  document.addEventListener("visibilitychange", restart);
  showState("Live");
  schedule();
});

// Before the first paint, so that the other theme never flashes.
if (localStorage.getItem(THEME)) root.dataset.theme = localStorage.getItem(THEME);
