// The token. It lasts as long as its tab, and a new tab gets it from those that are open.

const KEY = "tensorhold-token";
const ASK_MILLISECONDS = 150;
const tabs = new BroadcastChannel(KEY);
const changes = new EventTarget();
let refusal = "";
export let isNeeded = true;

/** A server that needs none takes any. */
export const token = () => (isNeeded ? sessionStorage.getItem(KEY) : "none");

/** Why the server turned the last token away, if it did. */
export const lastRefusal = () => refusal;

export function onTokenChange(listener) {
  changes.addEventListener("change", () => listener());
}

function keep(value) {
  if (value) sessionStorage.setItem(KEY, value);
  else sessionStorage.removeItem(KEY);
  changes.dispatchEvent(new Event("change"));
}

export function refuse(why) {
  refusal = why;
  keep(null);
}

export function logIn(given) {
  if (!/^[ -~]+$/.test(given)) return refuse("the token has characters that no token has");
  refusal = "";
  keep(given);
}

export function logOut() {
  tabs.postMessage({ leave: true });
  refuse("");
}

export async function findToken() {
  if (!token() && !location.hash.includes("token=")) {
    tabs.postMessage({ ask: true });
    const asked = new Promise((done) => {
      onTokenChange(done);
      setTimeout(done, ASK_MILLISECONDS);
    });
    isNeeded = (await (await fetch("login.json")).json()).needed;
    await asked;
  }
  return token();
}

tabs.onmessage = ({ data }) => {
  if (data.ask && isNeeded && token()) tabs.postMessage({ token: token() });
  if (data.token && !token()) logIn(data.token);
  if (data.leave) refuse("");
};
