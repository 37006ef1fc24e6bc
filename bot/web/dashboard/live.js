// While <main> has data-live, its parts follow the server's. What the reader has opened stays open.
const SECONDS = 2;
const sources = new WeakMap();

function remember(parent) {
  for (const part of parent.children) {
    sources.set(part, part.outerHTML);
    if (part.hasAttribute("data-parts")) remember(part);
  }
}

function follow(parent, fresh) {
  const parts = [...fresh.children];
  for (const part of [...parent.children]) {
    if (!parts.some((each) => each.id === part.id)) part.remove();
  }
  parts.forEach((part, place) => {
    const old = parent.children[place];
    if (old?.id !== part.id) parent.insertBefore(part, old ?? null);
    else if (part.hasAttribute("data-parts")) follow(old, part);
    else if (sources.get(old) !== sources.get(part)) {
      if (old.open) part.open = true;
      old.replaceWith(part);
    }
  });
}

async function poll() {
  const main = document.querySelector("main");
  if (!main.hasAttribute("data-live")) return;
  try {
    const answer = document.hidden ? null : await fetch(location.href);
    if (answer && answer.status < 500) {
      const fresh = new DOMParser().parseFromString(await answer.text(), "text/html").querySelector("main");
      main.toggleAttribute("data-live", fresh.hasAttribute("data-live"));
      remember(fresh);
      follow(main, fresh);
    }
  } catch {
    // The bot may be restarting.
  }
  setTimeout(poll, SECONDS * 1000);
}

function openTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (target instanceof HTMLDetailsElement) target.open = true;
}

remember(document.querySelector("main"));
setTimeout(poll, SECONDS * 1000);
addEventListener("hashchange", openTarget);
openTarget();
for (const choice of document.querySelectorAll("form select")) {
  choice.addEventListener("change", () => choice.form.requestSubmit());
}
// The newest releases are on the right.
for (const wide of document.querySelectorAll("[data-newest-last]")) wide.scrollLeft = wide.scrollWidth;
