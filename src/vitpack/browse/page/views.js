// The library, a search and the groups. Each is a generator that yields a page of elements.

import { card, group } from "/cards.js";
import { address, ask, byId, counted, dataAddress, element, nameOf, pause } from "/common.js";

const PAGE_ROWS = 60;

export function showState(kind, heading, ...rest) {
  byId("state").className = kind;
  byId("state").replaceChildren(...(heading ? [element("h2", {}, heading)] : []), ...rest);
}

export function showProgress(heading, share) {
  const bar = element("progress", { ariaLabel: heading, ...(share && { value: share }) });
  showState("loading", heading, bar);
}

const showEmpty = (heading, words) => showState("empty", heading, element("p", {}, words));

function setHeading(view, words, picture) {
  const image = picture && element("img", { src: picture, alt: "The query" });
  if (image) image.onerror = () => image.remove();
  byId("query-picture").replaceChildren(...(image ? [image] : []));
  byId("heading").textContent = words;
  document.title = `${words} · ${view.store.name}`;
}

async function* library(view) {
  const { under } = view.query;
  setHeading(view, under ? nameOf(under) : "Library");
  showProgress("Loading…");
  for (let after; ; ) {
    const { total, rows, more } = await ask("rows", { under, after }, view.signal);
    byId("count").textContent = counted(total, rows.some((row) => row.position) ? "row" : view.store.inputs.slice(0, -1));
    showState("");
    if (!total) showEmpty("This store is empty", "Fill it with vitpack embed, then reload this page.");
    yield rows.map((row) => card(row, view));
    if (!more) return;
    after = rows.at(-1).id;
  }
}

async function* search(view) {
  const { q, like, image, under } = view.query;
  if (like) setHeading(view, `Like ${nameOf(like)}`, dataAddress("/thumbnail", { id: like }));
  else if (image) setHeading(view, "Like your image", dataAddress("/upload", { id: image }));
  else setHeading(view, `“${q}”`);
  showProgress(!like && view.store.model.state === "loading" ? "Loading the model…" : "Searching…");
  const { rows } = await ask("search", { q, like, image, under }, view.signal);
  showState("");
  if (!rows.length) return showEmpty("No matches", "There is nothing here to compare it with.");
  byId("count").textContent = `the ${rows.length.toLocaleString()} closest, best first`;
  for (let start = 0; start < rows.length; start += PAGE_ROWS) {
    yield rows.slice(start, start + PAGE_ROWS).map((row) => card(row, view));
  }
}

async function* groups(view) {
  const isSimilar = view.query.view === "similar";
  const { under } = view.query;
  const min = isSimilar && (view.query.min ?? view.store.usual_score);
  setHeading(view, isSimilar ? "Similar" : "Duplicates");
  byId("score").min = view.store.least_score;
  if (isSimilar) byId("score").value = byId("score-text").value = min;
  const work = isSimilar ? "Comparing every pair…" : "Comparing every pair, then the files…";
  showProgress(work);
  for (let start = 0, afresh = view.afresh; ; afresh = false) {
    const answer = await ask("duplicates", { under, min, start, afresh }, view.signal);
    if (!answer.groups) {
      showProgress(`${work} ${Math.floor(answer.progress * 100)}%`, answer.progress);
      byId("state").append(element("p", {}, "You can go on browsing meanwhile."));
      await pause(300);
      continue;
    }
    const again = (words) => element("button", { onclick: view.restart }, words);
    const notes = [
      counted(answer.total, "group"),
      isSimilar && "these need not be copies",
      answer.unchecked && `${counted(answer.unchecked, "row")} missing, changed or unreadable`,
    ];
    if (answer.outdated) byId("count").replaceChildren(again("The store has changed: look again"));
    else byId("count").replaceChildren(notes.filter(Boolean).join(" · "));
    if (!answer.outdated && !isSimilar) byId("count").append(" ", again("Check again"));
    showState("");
    if (!answer.total && isSimilar) showEmpty("Nothing similar", "Lower the threshold to see more.");
    else if (!answer.total) showEmpty("No duplicates", "Open Similar to see looser likenesses.");
    yield answer.groups.map((each) => group(each, view));
    if ((start += answer.groups.length) >= answer.total) return;
  }
}

export const hasGroups = (query) => ["duplicates", "similar"].includes(query.view);

export const isLibrary = (query) => !(hasGroups(query) || query.q || query.like || query.image);

export function pagesOf(view) {
  if (isLibrary(view.query)) return library(view);
  return hasGroups(view.query) ? groups(view) : search(view);
}

/** The way down to the chosen folder, then the folders in it. */
export async function showFolders({ query, signal }) {
  const link = (under, properties, ...children) =>
    element("a", { href: address("/", { ...query, under }), className: "folder", ...properties }, ...children);
  const none = { top: "", folders: [] };
  const answer = await ask("folders", { under: query.under }, signal).catch(() => none);
  const trail = [link("", { title: answer.top }, "All folders")];
  let folder = answer.top;
  for (const name of (query.under ?? "").slice(folder.length).match(/[^/]*\/+|[^/]+/g) ?? []) {
    trail.push(link((folder += name), { title: folder }, nameOf(name)));
  }
  trail.at(-1).ariaCurrent = "location";
  const chips = answer.folders.map(([name, count]) => {
    const number = element("small", {}, count.toLocaleString());
    return link(folder + name, { className: "folder chip" }, nameOf(name), number);
  });
  const more = answer.more ? [`and ${answer.more.toLocaleString()} more`] : [];
  byId("trail").replaceChildren(...trail);
  byId("chips").replaceChildren(...chips, ...more);
}
