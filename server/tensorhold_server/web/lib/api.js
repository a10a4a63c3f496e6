// Requests to the server.

import { escaped, query } from "./address.js";
import { refuse, token } from "./session.js";

const WAIT_SECONDS = 0.5;
const LONG_INTEGER = /[:,[]-?\d{16,}[,\]}]/;

export class Problem extends Error {
  /** The status is 0 if there was no answer. */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }

  get isPassing() {
    return [0, 502, 503, 504].includes(this.status);
  }
}

/** It is relative to the page, which may be below a proxy's path. */
export function url(route, name, parameters = {}) {
  const tail = query(parameters);
  return new URL(`v1/${route}${name ? `/${escaped(name)}` : ""}${tail && `?${tail}`}`, location).href;
}

const unreachable = (signal) =>
  signal.aborted ? signal.reason : new Problem(0, "the server cannot be reached");

export async function request(target, signal) {
  const sent = token();
  const options = { headers: { authorization: `Bearer ${sent}` }, cache: "no-store", signal };
  const response = await fetch(target, options).catch(() => Promise.reject(unreachable(signal)));
  if (response.ok) return response;
  const { detail = `the server answered ${response.status}` } = await response.json().catch(() => ({}));
  if (response.status === 401 && sent === token()) refuse(detail);
  throw new Problem(response.status, detail);
}

export async function getText(target, signal) {
  return (await request(target, signal)).text().catch(() => Promise.reject(unreachable(signal)));
}

/** An integer that a double would round becomes a BigInt. */
function exact(_, value, { source } = {}) {
  return /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? BigInt(source) : value;
}

export async function get(target, signal) {
  const text = await getText(target, signal);
  return JSON.parse(text, LONG_INTEGER.test(text) ? exact : undefined);
}

/** For the routes that read tensors. They keep their work, and tell how much of it is done. */
export async function work(route, name, parameters, { signal, progress }) {
  for (;;) {
    const answer = await get(url(route, name, { ...parameters, wait: WAIT_SECONDS }), signal);
    if (answer.done === undefined) return answer;
    progress(answer.done);
  }
}
