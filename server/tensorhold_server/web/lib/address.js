// What is shown, as parameters after the "#", so that every view has a link.

/** It leaves readable what is safe so, and leaves no character that ends a shell's quotes. */
export function escaped(text) {
  return encodeURIComponent(text)
    .replace(/%(2F|3A|2C)/g, decodeURIComponent)
    .replace(/[!'()*]/g, (found) => `%${found.charCodeAt(0).toString(16).toUpperCase()}`);
}

/** Null and undefined are left out. */
export function query(parameters) {
  return Object.entries(parameters)
    .filter(([, value]) => value != null)
    .map(([name, value]) => `${escaped(name)}=${escaped(value)}`)
    .join("&");
}

export const link = (parameters) => `#${query(parameters)}`;

// A token that was pasted into the address may have a "+", which is no space here.
export const current = () =>
  Object.fromEntries(new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")));

export function go(parameters) {
  location.hash = link(parameters);
}

/** Note a change that the view shows already. It adds no entry to the history. */
export function amend(changes) {
  history.replaceState(null, "", link({ ...current(), ...changes }));
}

export const wholeNumber = (text) => (/^\d{1,15}$/.test(text) ? Number(text) : 0);
