// Fetches the page again, and patches only what differs, so that scroll, focus and typing are kept.
"use strict";

const PAUSE_MS = 2000;
const STALE_MS = 15000;
const GIVE_UP_MS = 150000;
// A page that is slow to make is asked for less often.
const PAUSES_PER_FETCH = 10;
const LONGEST_PAUSE_MS = 10000;

const main = document.querySelector("main");
const pulse = document.getElementById("pulse");
const stale = document.getElementById("stale");
const failureOf = (page) => page.querySelector(".failure h1")?.textContent;
const keyOf = (node) => node.dataset?.key;

let updated = new Date();
let problem = failureOf(main);
let hovered;

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old === document.activeElement && old.matches("input, select")) return;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }

  // Whatever has left goes first, since moving a node that stays would take the focus from it.
  const wanted = new Set([...fresh.children].map(keyOf));
  const keyed = new Map();
  for (const child of [...old.children].filter(keyOf)) {
    if (wanted.has(keyOf(child))) keyed.set(keyOf(child), child);
    else child.remove();
  }
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const key = keyOf(child);
    const match = key ? keyed.get(key) : next && !keyOf(next) && next;
    keyed.delete(key);
    const isSame = match && match.nodeName === child.nodeName;
    if (isSame && match === next) next = next.nextSibling;
    else old.insertBefore(isSame ? match : child, next);
    if (isSame && !match.isEqualNode(child)) patch(match, child);
  }
  while (next) {
    const extra = next;
    next = next.nextSibling;
    extra.remove();
  }
}

function report() {
  const isStale = Boolean(problem) || Date.now() - updated > STALE_MS;
  const text = `${problem ?? "Waiting for an answer"}. This is from ${updated.toLocaleTimeString()}.`;
  document.body.classList.toggle("stale", isStale);
  pulse.textContent = isStale ? "Stale" : "Live";
  stale.hidden = !isStale || Boolean(failureOf(main));
  if (stale.textContent !== text) stale.textContent = text;
}

function highlight() {
  for (const bar of main.querySelectorAll(".bar")) {
    bar.classList.toggle("lit", bar.dataset.job === hovered);
  }
}

async function refresh() {
  // Unlike location.href, this never has a user name and password in it, which fetch refuses.
  const address = location.origin + location.pathname + location.search;
  const response = await fetch(address, { signal: AbortSignal.timeout(GIVE_UP_MS) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!page.getElementById("pulse")) return `The dashboard cannot be reached (${response.status})`;
  if (response.ok || failureOf(main)) {
    patch(main, page.querySelector("main"));
    document.title = page.title;
    updated = new Date();
    if (hovered) highlight();
  }
  return failureOf(page);
}

async function keepUp() {
  const began = performance.now();
  if (!document.hidden) problem = await refresh().catch(() => "The dashboard cannot be reached");
  report();
  const pause = Math.min(PAUSES_PER_FETCH * (performance.now() - began), LONGEST_PAUSE_MS);
  setTimeout(keepUp, Math.max(PAUSE_MS, pause));
}

main.addEventListener("change", ({ target }) => {
  if (target.matches("select")) target.form.requestSubmit();
});
main.addEventListener("pointerover", ({ target }) => {
  const job = target.closest(".bar")?.dataset.job;
  if (job === hovered) return;
  hovered = job;
  highlight();
});

report();
setInterval(report, PAUSE_MS);
setTimeout(keepUp, PAUSE_MS);
