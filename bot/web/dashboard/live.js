// While <main> has data-live, the page polls the server and replaces the parts that changed.
// Whatever the reader has expanded stays open.
const POLL_SECONDS = 2;
const STALE_MINUTES = 5; // after this long, a page that doesn't poll says that it is old
const sources = new WeakMap();
let fetchedAt = Date.now();

function remember(parent) {
  for (const part of parent.children) {
    sources.set(part, part.outerHTML);
    if (part.hasAttribute("data-parts")) remember(part);
  }
}

function updateParts(parent, fresh) {
  const old = new Map([...parent.children].map((part) => [part.id, part]));
  const parts = [...fresh.children].map((part) => {
    const kept = old.get(part.id);
    if (kept && part.hasAttribute("data-parts")) updateParts(kept, part);
    else if (!kept || sources.get(kept) !== sources.get(part)) {
      if (kept?.open) part.open = true;
      return part;
    }
    return kept;
  });
  for (const part of [...parent.children]) if (!parts.includes(part)) part.remove();
  parts.forEach((part, place) => {
    if (parent.children[place] === part) return;
    parent.insertBefore(part, parent.children[place] ?? null);
    showFailures(part);
  });
}

// Updates the page. Returns a warning for the reader if that failed, or else "".
async function refresh(main) {
  const unanswered = "The bot doesn't answer.";
  try {
    const answer = await fetch(location.href, { signal: AbortSignal.timeout(15000) });
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    const fresh = page.querySelector("main");
    if (answer.status >= 500 || !fresh) return unanswered;
    if (fresh.hasAttribute("data-brief")) {
      return main.querySelector("#error") ? "" : "The bot is reading an edit of the issue.";
    }
    main.toggleAttribute("data-live", fresh.hasAttribute("data-live"));
    document.title = page.title;
    remember(fresh);
    updateParts(main, fresh);
    fetchedAt = Date.now();
    return "";
  } catch {
    return unanswered; // the bot may be restarting
  }
}

async function poll() {
  const main = document.querySelector("main");
  const notice = document.getElementById("stale");
  if (notice && !document.hidden) {
    const trouble = main.hasAttribute("data-live") ? await refresh(main) : "";
    const isOld = !main.hasAttribute("data-live") && Date.now() - fetchedAt > STALE_MINUTES * 60000;
    const since = new Date(fetchedAt).toISOString().slice(0, 16).replace("T", " ");
    notice.hidden = !trouble && !isOld;
    notice.firstElementChild.textContent = `${trouble} This page is as of ${since} UTC.`;
  }
  setTimeout(poll, POLL_SECONDS * 1000);
}

function openTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (target instanceof HTMLDetailsElement) target.open = true;
}

// Scrolls each grid to its first failing release, as a narrow screen has room for only a few.
function showFailures(within) {
  for (const grid of within.querySelectorAll(".grid")) {
    const failure = grid.querySelector(".bad, .flaky")?.getBoundingClientRect();
    const frame = grid.parentElement.getBoundingClientRect();
    if (failure && failure.right > frame.right) {
      grid.parentElement.scrollLeft += failure.left - frame.left - (frame.width - failure.width) / 2;
    }
  }
}

async function copy(button) {
  const code = button.nextElementSibling;
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code); // a page that isn't on https has no clipboard
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

// Pastes a long log from its error line on. The box would otherwise keep only torch's frames at the start.
function pasteError(event) {
  const box = event.target;
  const log = event.clipboardData.getData("text");
  if (log.length <= box.maxLength) return;
  const traceback = log.slice(Math.max(0, log.lastIndexOf("Traceback (most recent call last)")));
  const start = traceback.search(/(?<=^|\]: ?|\) |^E {3})(\w+\.)*[A-Z]\w+: /m);
  if (start < 0) return;
  event.preventDefault();
  box.value = traceback.slice(start).replace(/\s+/g, " ").slice(0, box.maxLength);
}

remember(document.querySelector("main"));
document.querySelector("[name=q]")?.addEventListener("paste", pasteError);
setTimeout(poll, POLL_SECONDS * 1000);
addEventListener("hashchange", openTarget);
addEventListener("click", ({ target }) => target.matches("button.copy") && copy(target));
// After Back, the form would still show the next page's filters, so reset it.
addEventListener("pageshow", () => document.querySelector("form.filters")?.reset());
openTarget();
showFailures(document);
for (const choice of document.querySelectorAll("form select")) {
  choice.addEventListener("change", () => choice.form.requestSubmit());
}
// The newest releases are on the right.
for (const wide of document.querySelectorAll("[data-newest-last]")) wide.scrollLeft = wide.scrollWidth;
