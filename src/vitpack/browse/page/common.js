export const byId = (id) => document.getElementById(id);

/** Children that are strings become text, never markup. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export function address(path, parameters = {}) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return query ? `${path}?${query}` : path;
}

export const currentQuery = () => Object.fromEntries(new URLSearchParams(location.search));

// The token moves from the address to local storage, which unlike a cookie belongs to one port.
// So other tabs and bookmarks work too. Where storage is blocked, it lasts until a reload.
const { token: given, ...rest } = currentQuery();
let token = given;
try {
  if (given) localStorage.setItem("token", given);
  token = localStorage.getItem("token");
} catch {}
if (given) history.replaceState(history.state, "", address("/", rest));

/** Of a route that gives the store's data. */
export const dataAddress = (path, parameters) => address(path, { ...parameters, token });

/** Once `signal` is aborted this never resolves, so a stale answer cannot be shown. */
export async function ask(route, parameters, signal, body) {
  let response, answer;
  try {
    const method = body ? "POST" : "GET";
    response = await fetch(dataAddress(`/api/${route}`, parameters), { signal, method, body });
    answer = await response.json();
  } catch {
    answer = { error: "vitpack browse does not answer. Is it still running?", isDown: true };
  }
  if (signal?.aborted) return new Promise(() => {});
  if (!answer.error) return answer;
  const { isDown = false } = answer;
  const status = isDown ? 0 : response.status;
  throw Object.assign(new Error(answer.error), { status, mayPass: isDown || status >= 500 });
}

export const sentence = (words) => words[0].toUpperCase() + words.slice(1);

const WHY_NO_ROW = { 0: "server stopped", 404: "no longer in the store", 409: "the store was made anew" };

/** A row's details. If its input cannot be shown, `absence` says why in a few words. */
export const detailsOf = (parameters, signal) =>
  ask("row", parameters, signal).catch((error) => ({
    absence: WHY_NO_ROW[error.status] ?? "cannot be shown",
    missing: error.message,
    columns: [],
  }));

export const pause = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));
export const nameOf = (id) => id.split("/").findLast(Boolean) ?? id;
export const counted = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
export const pixelsOf = (row) => `${row.width} × ${row.height}`;

export function sizeOf({ bytes }) {
  return bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}
