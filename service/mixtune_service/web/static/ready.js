// Shows the controls. Modules run in the order of their tags, so the page's own has set its handlers by now.

document.body.classList.remove("loading");
