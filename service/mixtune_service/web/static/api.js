// The service's public API, and how the page lives through the service being away.

import { byId, say } from "./dom.js";
import { anotherKey, keyHeaders } from "./key.js";

const PATIENCE_MS = 60_000;
const AWAY = "The service does not answer. Try again in a moment.";

export class ApiError extends Error {
  /** `status` is 0 when there was no answer. */
  constructor(status, body) {
    super(body?.error?.message ?? (status && status < 500 ? `The request was refused with status ${status}.` : AWAY));
    this.status = status;
    this.param = body?.error?.param ?? null;
    this.isPassing = status === 0 || status > 500;
  }
}

const noAnswer = () => Promise.reject(new ApiError(0));

/** The response, if it is a success. Asks for a key when one is needed. */
export async function request(path, options = {}) {
  for (;;) {
    const headers = { ...options.headers, ...keyHeaders() };
    const signal = options.patient ? null : AbortSignal.timeout(PATIENCE_MS);
    const response = await fetch(path, { ...options, headers, signal, cache: "no-store" }).catch(noAnswer);
    if (response.ok) return response;
    if (response.status !== 401) throw new ApiError(response.status, await response.json().catch(() => null));
    await anotherKey(headers);
  }
}

export const get = async (path, options) => (await request(path, options)).json().catch(noAnswer);

export const getText = async (path) => (await request(path)).text().catch(noAnswer);

/** A string is sent as YAML, and anything else as JSON. */
export function post(path, body = {}, headers = {}) {
  const [type, text] = typeof body === "string" ? ["yaml", body] : ["json", JSON.stringify(body)];
  return get(path, { method: "POST", body: text, headers: { "Content-Type": `application/${type}`, ...headers } });
}

export const jobPath = (id) => `/v1/jobs/${encodeURIComponent(id)}`;

/** For what may rightly not be there: gives null when the service refuses. */
export const optional = (answer) => answer.catch((error) => (error.status < 500 && error.status ? null : Promise.reject(error)));

/** `fetch` cannot tell how much it has sent. */
export async function upload(file, onProgress) {
  for (;;) {
    const [sender, form, headers] = [new XMLHttpRequest(), new FormData(), keyHeaders()];
    form.append("file", file);
    sender.open("POST", "/v1/files");
    sender.responseType = "json";
    for (const [name, value] of Object.entries(headers)) sender.setRequestHeader(name, value);
    sender.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    await new Promise((resolve) => {
      sender.onloadend = resolve;
      sender.send(form);
    });
    if (sender.status === 200) return sender.response;
    if (sender.status !== 401) throw new ApiError(sender.status, sender.response);
    await anotherKey(headers);
  }
}

/** The result of `ask`, tried again for as long as the service is away. */
export async function persistently(ask) {
  for (;;) {
    try {
      const result = await ask();
      byId("away").hidden = true;
      return result;
    } catch (error) {
      byId("away").hidden = !error.isPassing;
      if (!error.isPassing) throw error;
      await sleep(1);
    }
  }
}

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

/**
 * Calls `refresh` again and again while the page is visible, `seconds()` after the last call ended.
 * Returns a function that brings the next call forward.
 */
export function keepFresh(refresh, seconds, failure = byId("failure")) {
  let wake;
  async function loop() {
    for (;;) {
      const woken = new Promise((resolve) => (wake = resolve));
      try {
        await persistently(refresh);
        say(failure, null);
      } catch (error) {
        if (!(error instanceof ApiError)) reportError(error);
        say(failure, error.message);
        if (error.status === 404) return;
      }
      await (document.hidden ? woken : Promise.race([woken, sleep(seconds())]));
    }
  }
  loop();
  document.addEventListener("visibilitychange", () => wake());
  return () => wake();
}
