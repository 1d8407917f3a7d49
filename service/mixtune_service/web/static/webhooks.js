// A team's webhooks. A new one's secret is shown once, and kept nowhere here.

import { get, keepFresh, post, request } from "./api.js";
import { byId, el, fill, say, table } from "./dom.js";
import * as format from "./format.js";

function state({ error, pending, delivered_at }) {
  if (error) return [el("span.badge.error", "Failing"), el("p.hint", error, pending > 0 && ` ${format.counted(pending, "event")} will be sent again.`)];
  return delivered_at ? [el("span.badge.succeeded", "Delivered"), el("p.hint", format.ago(delivered_at))] : el("span.badge", "Nothing sent yet");
}

async function remove({ id }) {
  try {
    await request(`/v1/webhooks/${encodeURIComponent(id)}`, { method: "DELETE" });
    say(byId("secret"), null);
    refreshSoon();
  } catch (error) {
    say(byId("failure"), error.message);
  }
}

const row = (webhook) => [
  el("th.breaks", { scope: "row" }, webhook.url, el("p.hint", format.listed(webhook.id, webhook.created_by))),
  el("td", state(webhook)),
  el("td.figure", el("button.plain", { type: "button", "aria-label": `Remove ${webhook.id}`, onclick: () => remove(webhook) }, "Remove")),
];

async function refresh() {
  const { data } = await get("/v1/webhooks");
  byId("webhooks").hidden = !data.length;
  fill(byId("webhooks"), table(["Address", "Latest try", el("th", el("span.unseen", "Actions"))], data.map(row)));
}

const refreshSoon = keepFresh(refresh, () => 5);
byId("add").addEventListener("submit", async (event) => {
  event.preventDefault();
  try {
    const { secret } = await post("/v1/webhooks", { url: byId("url").value });
    say(byId("secret"), ["Verify its messages with this secret, which is shown only now: ", el("code", secret)]);
    fill(byId("url-error"), null);
    byId("url").value = "";
    refreshSoon();
  } catch (error) {
    fill(byId("url-error"), error.message);
  }
});
