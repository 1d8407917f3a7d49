// A row of tabs that the arrow keys move along. The open one is kept in the URL's fragment.

import { byId } from "./dom.js";

/** Returns a function that gives the open tab's name. */
export function connectTabs(onChange) {
  const tabs = [...document.querySelectorAll("[role=tab]")];
  const names = tabs.map((tab) => tab.id.replace(/-tab$/, ""));
  const current = () => names.find((name) => `#${name}` === location.hash) ?? names[0];

  function show() {
    tabs.forEach((tab, index) => {
      const isOpen = names[index] === current();
      tab.ariaSelected = isOpen;
      tab.tabIndex = isOpen ? 0 : -1;
      byId(`${names[index]}-panel`).hidden = !isOpen;
    });
  }

  function open(index) {
    history.replaceState(null, "", `#${names.at(index)}`);
    show();
    tabs.at(index).focus();
    onChange();
  }

  tabs.forEach((tab, index) => {
    tab.addEventListener("click", () => open(index));
    tab.addEventListener("keydown", (event) => {
      const next = { ArrowLeft: index - 1, ArrowRight: (index + 1) % tabs.length, Home: 0, End: -1 }[event.key];
      if (next === undefined) return;
      event.preventDefault();
      open(next);
    });
  });
  addEventListener("hashchange", () => {
    show();
    onChange();
  });
  show();
  return current;
}
