// A team's secrets. A value goes to the service and is kept nowhere here.

import { get, persistently, request } from "./api.js";
import { byId, el, fill, say, table } from "./dom.js";
import * as format from "./format.js";

const PURPOSES = [
  [/^HF_/, "Private and gated models and datasets on Hugging Face"],
  [/^WANDB_/, "The wandb tracker"],
  [/^MLFLOW_/, "The MLflow tracker"],
];
const dialog = byId("secret-dialog");

const pathOf = (name) => `/v1/secrets/${encodeURIComponent(name)}`;

function state({ source, updated_at, updated_by }) {
  if (source === "team") return [el("span.badge.succeeded", "Set"), el("p.hint", format.listed(updated_by, format.ago(updated_at)))];
  return el("span.badge", source === "operator" ? "The operator's, if any" : "Not set");
}

function row(secret) {
  const { name, source } = secret;
  const button = (label, onclick) => el("button.plain", { type: "button", "aria-label": `${label} ${name}`, onclick }, label);
  const actions = source === "team" ? [button("Replace", () => askForValue(name)), button("Remove", () => askToRemove(name))] : button("Set", () => askForValue(name));
  const purpose = PURPOSES.find(([pattern]) => pattern.test(name))?.[1];
  return [el("th", { scope: "row" }, el("strong", name), el("p.hint", purpose)), el("td", state(secret)), el("td.figure", actions)];
}

async function refresh() {
  const { data } = await persistently(() => get("/v1/secrets"));
  fill(byId("secrets"), table(["Secret", "State", el("th", el("span.unseen", "Actions"))], data.map(row)));
}

function ask(title, action, takesValue, send) {
  fill(byId("secret-title"), title);
  fill(byId("secret-action"), action);
  say(byId("secret-error"), null);
  byId("secret-action").className = takesValue ? "primary" : "danger";
  byId("secret-value").disabled = byId("secret-field").hidden = !takesValue;
  byId("secret-removal").hidden = takesValue;
  dialog.querySelector("form").onsubmit = async (event) => {
    event.preventDefault();
    try {
      await send();
      dialog.close();
      await refresh();
    } catch (error) {
      say(byId(dialog.open ? "secret-error" : "failure"), error.message);
    }
  };
  dialog.showModal();
}

function askForValue(name) {
  const body = () => JSON.stringify({ value: byId("secret-value").value.trim() });
  ask(`Set ${name}`, "Save", true, () => request(pathOf(name), { method: "PUT", body: body(), headers: { "Content-Type": "application/json" } }));
}

const askToRemove = (name) => ask(`Remove ${name}?`, "Remove", false, () => request(pathOf(name), { method: "DELETE" }));

byId("secret-cancel").addEventListener("click", () => dialog.close());
dialog.addEventListener("close", () => (byId("secret-value").value = ""));
refresh().catch((error) => say(byId("failure"), error.message));
