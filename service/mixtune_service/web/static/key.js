// The API key: kept for this tab unless the user asks for more, and sent only as a header.

import { byId } from "./dom.js";

const NAME = "mixtune-key";
const dialog = byId("key-dialog");
let asking = null;

const stored = () => sessionStorage.getItem(NAME) ?? localStorage.getItem(NAME);

function forget() {
  sessionStorage.removeItem(NAME);
  localStorage.removeItem(NAME);
}

export const keyHeaders = () => (stored() ? { Authorization: `Bearer ${stored()}` } : {});

/** Resolves once there is another key to try than the one in `sentHeaders`, which the service refused. */
export async function anotherKey(sentHeaders) {
  if (!asking && sentHeaders.Authorization !== keyHeaders().Authorization) return;
  asking ??= new Promise((resolve) => {
    byId("key-error").textContent = stored() ? "That key is wrong, or has been revoked." : "";
    forget();
    dialog.querySelector("form").onsubmit = (event) => {
      event.preventDefault();
      (byId("remember-key").checked ? localStorage : sessionStorage).setItem(NAME, byId("key").value.trim());
      byId("key").value = "";
      byId("forget-key").hidden = false;
      asking = null;
      dialog.close();
      resolve();
    };
    dialog.showModal();
  });
  await asking;
}

// Nothing on the page works without the key, so Escape does not dismiss the question.
dialog.addEventListener("close", () => asking && !dialog.open && dialog.showModal());
byId("forget-key").hidden = !stored();
byId("forget-key").addEventListener("click", () => {
  forget();
  sessionStorage.clear(); // with the draft of a job
  location.reload();
});
