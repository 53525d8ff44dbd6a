// The larger view of one row.

import { address, byId, currentQuery, dataAddress, detailsOf, element, nameOf, pixelsOf, sentence, sizeOf } from "/common.js";

let request = new AbortController();

export function closeViewer() {
  request.abort();
  byId("viewer").close();
  byId("large").replaceChildren();
}

/** Links to the moments or pages beside this one, in its own file. */
function showParts({ parts = [], position = "" }) {
  const kind = position.startsWith("page") ? "page" : "moment";
  const link = (id, words) =>
    id && element("a", { className: "button part", href: address("/", { ...currentQuery(), show: id }) }, words);
  const links = [link(parts[0], `‹ Previous ${kind}`), link(parts[1], `Next ${kind} ›`)];
  byId("parts").replaceChildren(...links.filter(Boolean));
}

/** `row` has at least an id. With `beside`, the details that it returns name the library's next rows. */
export async function openViewer(row, store, beside) {
  request.abort();
  request = new AbortController();
  const show = (...children) => byId("large").replaceChildren(...children);
  const { show: _, ...query } = currentQuery();
  const asked = detailsOf({ id: row.id, under: query.under, beside }, request.signal);
  const fail = ({ absence = "cannot be read", missing }) =>
    show(element("div", { className: "missing" }, element("h2", {}, sentence(absence)), missing));
  byId("viewer-name").textContent = nameOf(row.id);
  byId("more-like").href = address("/", { like: row.id, under: query.under });
  byId("facts").replaceChildren();
  byId("parts").replaceChildren();
  Object.assign(byId("copy"), { textContent: "Copy path", onclick: null });
  show();
  if (store.inputs === "images") {
    // The thumbnail is at hand, and stands in until the large picture has come.
    const [small, large] = ["/thumbnail", "/picture"].map((route) =>
      element("img", { src: dataAddress(route, { id: row.id, version: row.version }), alt: "" }),
    );
    large.alt = row.caption ?? nameOf(row.id);
    large.onload = () => small.remove();
    large.onerror = async () => {
      const details = await detailsOf({ id: row.id }, request.signal);
      if (large.isConnected) fail(details);
    };
    show(small, large);
  }
  if (!byId("viewer").open) byId("viewer").showModal();

  const details = await asked;
  if (details.missing) fail(details);
  showParts(details);
  if (details.text) show(element("p", { className: "text" }, details.text));
  const href = address("/", { ...query, under: details.folder });
  const facts = [
    ["Path", details.source],
    ["Folder", details.folder && element("a", { href, className: "folder" }, nameOf(details.folder))],
    ["Position", details.position],
    ["Id", details.id !== details.source && details.id],
    ["Size", details.width && `${pixelsOf(details)} pixels · ${sizeOf(details)}`],
    ["Similarity", row.score?.toFixed(3)],
    ...details.columns,
  ];
  for (const [name, value] of facts.filter(([, value]) => value)) {
    byId("facts").append(element("dt", {}, name), element("dd", {}, value));
  }
  byId("copy").onclick = async () => {
    await navigator.clipboard.writeText(details.source ?? row.id);
    byId("copy").textContent = "Copied";
  };
  return details;
}
