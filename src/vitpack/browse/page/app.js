// The address says what is shown. A history entry's state says where in it the person was.

import { rowOf } from "/cards.js";
import { address, ask, byId, currentQuery, element, pause } from "/common.js";
import { closeViewer, openViewer } from "/viewer.js";
import { hasGroups, pagesOf, showFolders, showProgress, showState } from "/views.js";

const AHEAD_PIXELS = 800;
const results = byId("results");
const cards = () => [...results.querySelectorAll(".card")];
const cardOf = (id) => cards().find((card) => rowOf.get(card).id === id);
const store = {};
let view, remembering;

function showError(error, retry) {
  const sentence = error.message[0].toUpperCase() + error.message.slice(1);
  const again = element("button", { onclick: retry }, "Try again");
  showState("error", "That did not work", element("p", { role: "alert" }, sentence), again);
}

// History

function remember() {
  clearTimeout(remembering);
  if (!view?.settled) return;
  const focus = rowOf.get(document.activeElement)?.id ?? history.state?.focus;
  history.replaceState({ ...history.state, pages: view.pages, scroll: scrollY, focus }, "");
}

function go(href, state = null) {
  remember();
  const isSame = new URL(href, location).href === location.href;
  history[isSame ? "replaceState" : "pushState"](state, "", href);
  render({ again: isSame });
}

async function render({ again = false, afresh = false } = {}) {
  clearTimeout(remembering);
  const { show, ...query } = currentQuery();
  const key = address("/", query);
  if (again || view?.key !== key) {
    closeViewer();
    const own = begin(key, query, afresh);
    await restore(own, history.state ?? {});
    if (own !== view) return;
  }
  const shown = currentQuery().show;
  if (shown) {
    view.shown = shown;
    openViewer(rowOf.get(cardOf(shown)) ?? { id: shown }, store);
    markEnds();
  } else if (byId("viewer").open || view.shown) {
    closeViewer();
    cardOf(view.shown)?.focus();
    view.shown = null;
  }
}

/** Ends the view that is shown, and with it its requests. */
function clear() {
  view?.controller.abort();
  for (const image of results.querySelectorAll("img")) image.removeAttribute("src");
  results.replaceChildren();
  byId("count").replaceChildren();
  const controller = new AbortController();
  view = { controller, signal: controller.signal, store, pages: 0 };
  return view;
}

function begin(key, query, afresh) {
  const restart = () => render({ again: true, afresh: true });
  const isNext = Boolean(view);
  Object.assign(clear(), { key, query, afresh, restart, isNext });
  view.source = pagesOf(view);
  const shown = hasGroups(query) ? query.view : "library";
  results.className = hasGroups(query) ? "groups" : "grid";
  byId("words").value = query.q ?? "";
  byId("threshold").hidden = shown !== "similar";
  for (const name of ["library", "duplicates", "similar"]) {
    const href = address("/", { view: name !== "library" && name, under: query.under });
    Object.assign(byId(`to-${name}`), { href, ariaCurrent: name === shown ? "page" : null });
  }
  if (byId("folders").contains(document.activeElement)) document.activeElement.blur();
  showFolders(view);
  return view;
}

async function restore(own, { pages = 1, scroll = 0, focus }) {
  const hadFocus = document.activeElement;
  while ((await loadPage(own)) && own.pages < pages);
  if (own !== view) return;
  scrollTo(0, scroll);
  const isLost = document.activeElement === document.body;
  const isUntouched = isLost || document.activeElement === hadFocus;
  const card = isUntouched && cardOf(focus);
  if (card) card.focus({ preventScroll: true });
  else if (isLost && own.isNext) byId("heading").focus({ preventScroll: true });
  own.settled = true;
  fill();
}

// Loading more

/** Whether there was another page. */
async function loadPage(own) {
  if (own !== view) return false;
  try {
    const { done, value } = await own.source.next();
    if (done || own !== view) return false;
    results.append(...value);
    own.pages += 1;
    return true;
  } catch (error) {
    if (own === view) showError(error, () => (remember(), own.restart()));
    return false;
  }
}

async function fill() {
  const own = view;
  if (!own?.settled || own.filling) return;
  own.filling = true;
  const isNear = () => byId("end").getBoundingClientRect().top < innerHeight + AHEAD_PIXELS;
  while (isNear() && (await loadPage(own)));
  own.filling = false;
}

// The larger view

function markEnds() {
  const all = cards();
  const at = all.indexOf(cardOf(view.shown));
  byId("previous").ariaDisabled = at <= 0;
  byId("next").ariaDisabled = at < 0 || at === all.length - 1;
}

async function step(by) {
  const own = view;
  if (cards().slice(-2).includes(cardOf(own.shown))) await loadPage(own);
  const at = cards().indexOf(cardOf(own.shown));
  const card = own === view && at >= 0 && cards()[at + by];
  if (!card) return;
  history.replaceState({ ...history.state, pages: own.pages }, "", card.href);
  render();
}

function leaveViewer() {
  if (history.state?.isOverGrid) return history.back();
  history.replaceState(history.state, "", view.key);
  render();
}

// Searching

async function searchByImage(file) {
  remember();
  closeViewer();
  const { signal } = clear();
  showProgress("Reading your image…");
  try {
    if (file.size > store.upload_bytes) {
      throw new Error(`the image is over ${store.upload_bytes / 1e6} MB; use a smaller copy`);
    }
    const { image } = await ask("upload", {}, signal, file);
    go(address("/", { image, under: currentQuery().under }));
  } catch (error) {
    showError(error, () => byId("file").click());
  }
}

async function followModel() {
  while (store.model.state === "loading") {
    await pause(500);
    Object.assign(store, await ask("store").catch(() => ({})));
  }
  const { state, error, texts, images } = store.model;
  const noTexts = "This store's model knows no words. Search by image: choose one, or drop one here.";
  const notice = state === "failed" ? `Searching is off: ${error}.` : texts ? "" : noTexts;
  Object.assign(byId("notice"), { textContent: notice, hidden: !notice });
  byId("choose").hidden = images === false;
  if (texts === false) byId("words").placeholder = "Search by image";
}

// Events

function moveInGrid(event) {
  const all = cards();
  const from = event.target.getBoundingClientRect();
  const at = all.indexOf(event.target);
  const isForward = ["ArrowRight", "ArrowDown"].includes(event.key);
  const others = isForward ? all.slice(at + 1) : all.slice(0, at).reverse();
  const isInColumn = (card) => {
    const { left, right } = card.getBoundingClientRect();
    return left < from.right && right > from.left;
  };
  const isSideways = ["ArrowLeft", "ArrowRight"].includes(event.key);
  (isSideways ? others[0] : others.find(isInColumn))?.focus();
  event.preventDefault();
}

function onKey(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  if (byId("viewer").open) {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (by) step(by);
  } else if (event.key === "/" && event.target !== byId("words")) {
    event.preventDefault();
    byId("words").select();
    byId("words").focus();
  } else if (event.key === "ArrowDown" && event.target === byId("words")) {
    event.preventDefault();
    cards()[0]?.focus();
  } else if (event.key.startsWith("Arrow") && rowOf.has(event.target)) {
    moveInGrid(event);
  }
}

function onClick(event) {
  const link = event.target.closest("a[href]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  if (!rowOf.has(link)) return go(link.href);
  link.focus({ preventScroll: true });
  go(link.href, { pages: view.pages, scroll: scrollY, isOverGrid: true });
}

function onFiles(event, files) {
  byId("drop").hidden = true;
  if (!files.length) return;
  event.preventDefault();
  searchByImage(files[0]);
}

function listen() {
  addEventListener("popstate", () => render());
  addEventListener("keydown", onKey);
  addEventListener("click", onClick);
  addEventListener("resize", fill);
  addEventListener("beforeunload", remember);
  addEventListener("scroll", () => {
    fill();
    clearTimeout(remembering);
    remembering = setTimeout(remember, 200);
  });
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("drop").hidden = false;
  });
  addEventListener("dragleave", (event) => (byId("drop").hidden ||= !event.relatedTarget));
  addEventListener("drop", (event) => onFiles(event, event.dataTransfer.files));
  addEventListener("paste", (event) => onFiles(event, event.clipboardData.files));
  byId("choose").onclick = () => byId("file").click();
  byId("file").onchange = (event) => {
    onFiles(event, event.target.files);
    event.target.value = ""; // so that the same file can be chosen again
  };
  byId("search").onsubmit = (event) => {
    event.preventDefault();
    go(address("/", { q: byId("words").value.trim(), under: currentQuery().under }));
  };
  byId("score").oninput = ({ target }) => (byId("score-text").value = target.value);
  byId("score").onchange = ({ target }) => {
    history.replaceState(null, "", address("/", { ...currentQuery(), min: target.value }));
    render();
  };
  byId("previous").onclick = () => step(-1);
  byId("next").onclick = () => step(1);
  byId("close").onclick = leaveViewer;
  byId("viewer").oncancel = (event) => {
    event.preventDefault();
    leaveViewer();
  };
}

history.scrollRestoration = "manual";
try {
  Object.assign(store, await ask("store"));
  byId("store-name").textContent = store.name;
  listen();
  followModel();
  render();
} catch (error) {
  showError(error, () => location.reload());
}
