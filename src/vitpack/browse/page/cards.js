// A row in the grid, and a group of copies or of similar rows.

import { address, currentQuery, dataAddress, detailsOf, element, nameOf, pixelsOf, sentence, sizeOf } from "/common.js";

export const rowOf = new WeakMap(); // by card

const missing = ({ absence = "cannot be read" }) => element("div", { className: "missing" }, sentence(absence));

function frameOf(row, view) {
  const frame = element("div", { className: "frame" });
  if (view.store.inputs === "images") {
    const image = element("img", { loading: "lazy", alt: "" });
    image.onerror = async () => frame.replaceChildren(missing(await detailsOf({ id: row.id }, view.signal)));
    image.src = dataAddress("/thumbnail", { id: row.id, version: row.version });
    frame.append(image, ...(row.position ? [element("span", { className: "position" }, row.position)] : []));
  }
  return frame;
}

function linkTo(row, view, corner, ...notes) {
  const name = element("span", { className: "name" }, nameOf(row.id));
  const link = element(
    "a",
    { className: "card", title: row.id, href: address("/", { ...currentQuery(), show: row.id }) },
    frameOf(row, view),
    element("span", { className: "line" }, name, corner),
    ...notes,
  );
  rowOf.set(link, row);
  return link;
}

/** What only the row's file can tell. */
async function detailsFor(link, view) {
  const details = await detailsOf({ id: rowOf.get(link).id }, view.signal);
  if (view.store.inputs === "texts") {
    const text = details.text && element("p", { className: "text" }, details.text);
    link.firstChild.replaceChildren(text || missing(details));
  }
  return details;
}

export function card(row, view) {
  const score = "score" in row && element("span", { className: "score" }, row.score.toFixed(3));
  const caption = row.caption && element("span", { className: "note" }, row.caption);
  const link = linkTo(row, view, score, caption);
  if (view.store.inputs === "texts") detailsFor(link, view);
  return link;
}

/** Among copies, the first is the best of the whole group. */
export function group({ size, rows }, view) {
  const areCopies = view.query.view === "duplicates";
  const members = rows.map((row, rank) => {
    const folder = row.id.split("/").slice(0, -1).slice(-2).join("/");
    const facts = element("span", { className: "note facts" });
    const mark = areCopies && !rank && element("span", { className: "best" }, "best");
    const link = linkTo(row, view, mark, facts, element("span", { className: "note" }, folder));
    return { link, facts };
  });
  describe(members, view);
  const least = Math.min(...rows.map((row) => row.score)).toFixed(3);
  const some = size > rows.length ? `The first ${rows.length} of ` : "";
  const kind = areCopies ? "copies" : `alike · from ${least}`;
  return element(
    "section",
    { className: "group" },
    element("h2", {}, `${some}${size.toLocaleString()} ${kind}`),
    element("div", {}, ...members.map(({ link }) => link)),
  );
}

async function describe(members, view) {
  for (const { link, facts } of members) {
    const details = await detailsFor(link, view);
    if (details.width) facts.textContent = `${pixelsOf(details)} · ${sizeOf(details)}`;
  }
}
