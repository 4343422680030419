// Live updates, forms, theme and keys. The pages work without this script; it only saves reloading them.
"use strict";

const root = document.documentElement;
const THEME = "queuety-theme";
const FIELDS = "input, textarea, select";

// Live updates: fetch the page again and change only what differs, so that no node is needlessly replaced.

let paused = false;
let timer = 0;
let latest = 0;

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

function morph(node, fresh) {
  if (!(node instanceof Element)) {
    if (node.data !== fresh.data && !isSelected(node)) node.data = fresh.data;
    return;
  }
  if (node.hasAttribute("data-own") || (node === document.activeElement && node.matches(FIELDS))) return;
  const follows = node.hasAttribute("data-follow") && node.scrollTop + node.clientHeight >= node.scrollHeight - 4;
  copyAttributes(node, fresh);
  morphChildren(node, fresh);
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

function morphChildren(parent, fresh) {
  const [old, wanted] = [keyed(parent), keyed(fresh)];
  for (const [key, child] of old) {
    if (wanted.has(key)) continue;
    // What someone is working in stays, marked as out of date, until they leave it.
    if (isInUse(child)) child.classList.add("gone");
    else child.remove();
  }
  // Moving a node drops its focus, so those in use stay put and the others are placed around them.
  let previous = null;
  for (const [key, next] of wanted) {
    const child = old.get(key) ?? next;
    const place = () => (previous ? previous.nextSibling : parent.firstChild);
    while (place()?.classList?.contains("gone") && place() !== child) previous = place();
    if (child !== place() && (child === next || !isInUse(child))) parent.insertBefore(child, place());
    if (child !== next) morph(child, next);
    previous = child;
  }
}

function showState(state) {
  const button = document.getElementById("live");
  button.textContent = state;
  button.dataset.state = state.toLowerCase();
}

async function refresh() {
  clearTimeout(timer);
  const turn = ++latest;
  const began = performance.now();
  try {
    const response = await fetch(location.href, { redirect: "error", signal: AbortSignal.timeout(30000) });
    if (!response.ok) throw new Error(response.statusText);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    if (turn !== latest) return;
    morph(document.body, fresh.body);
    showState(paused ? "Paused" : "Live");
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
    redirect: "error",
  }).catch(() => null);
  if (!response) {
    refusal.textContent = "No answer came. Check whether it went through before you try again.";
    return;
  }
  const text = await response.text();
  refusal.textContent = response.ok ? "" : text;
  if (!response.ok) return;
  if (text !== location.pathname) return location.assign(text);
  form.reset();
  if (form.popover) form.hidePopover();
  await refresh();
  // A control that the action did away with would otherwise linger, because it has the focus.
  const spent = document.activeElement.closest(".gone");
  if (spent?.contains(form)) {
    spent.remove();
    document.getElementById("main").focus({ preventScroll: true });
  }
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (sending.has(form)) return;
  sending.add(form);
  send(form, event.submitter).finally(() => sending.delete(form));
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
