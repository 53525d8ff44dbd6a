// The larger view of one row.

import { address, ask, byId, currentQuery, dataAddress, element, nameOf, pixelsOf, sizeOf } from "/common.js";

let request = new AbortController();

export function closeViewer() {
  request.abort();
  byId("viewer").close();
  byId("large").replaceChildren();
}

/** `row` has at least an id. */
export async function openViewer(row, store) {
  request.abort();
  request = new AbortController();
  const show = (...children) => byId("large").replaceChildren(...children);
  const fail = (reason) =>
    show(element("div", { className: "missing" }, element("h2", {}, "File missing or unreadable"), reason));
  byId("viewer-name").textContent = nameOf(row.id);
  byId("more-like").href = address("/", { like: row.id, under: currentQuery().under });
  byId("facts").replaceChildren();
  Object.assign(byId("copy"), { textContent: "Copy path", onclick: null });
  show();
  if (store.inputs === "images") {
    // The thumbnail is at hand, and stands in until the large picture has come.
    const [small, large] = ["/thumbnail", "/picture"].map((route) =>
      element("img", { src: dataAddress(route, { id: row.id, version: row.version }), alt: "" }),
    );
    large.alt = row.caption ?? nameOf(row.id);
    large.onload = () => small.remove();
    large.onerror = () => large.isConnected && fail();
    show(small, large);
  }
  if (!byId("viewer").open) byId("viewer").showModal();

  const details = await ask("row", { id: row.id }, request.signal).catch((error) => ({
    missing: error.message,
    columns: [],
  }));
  if (details.missing) fail(details.missing);
  if (details.text) show(element("p", { className: "text" }, details.text));
  const href = address("/", { under: details.folder });
  const facts = [
    ["Path", details.source],
    ["Folder", details.folder && element("a", { href }, nameOf(details.folder))],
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
}
