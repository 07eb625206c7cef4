// Text from traffic reaches the page only through textContent.
"use strict";

const SCOPES = { once: ["Allow once", "y"], run: ["This run", "r"], project: ["This project", "p"], always: ["Always", "a"] };
const SCOPE_WORDS = { run: "for this run", project: "for this project", always: "always" };
const VERDICTS = { allow: "allowed", deny: "refused", error: "failed", ask: "asked", answer: "answered" };
const SETTLE_MS = 500; // a click or key that comes sooner after a card has appeared or moved was meant for another
const PAGE = 100;

if (location.hash.length > 1) {
  sessionStorage.token = location.hash.slice(1);
  history.replaceState(null, "", "/");
}
addEventListener("hashchange", () => location.reload());

const byId = (id) => document.getElementById(id);
const cards = new Map();
const drawn = {};
let limit = PAGE;
let liveRuns = [];

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

function size(bytes) {
  if (bytes < 1024) return `${bytes} B`;
  return bytes < 2 ** 20 ? `${Math.round(bytes / 1024)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`;
}

const lastName = (path) => path.split("/").pop() || path;
const clock = (time) => new Date(time).toLocaleTimeString([], { hourCycle: "h23" });

async function call(path, body) {
  const options = { headers: { Authorization: `Bearer ${sessionStorage.token}` } };
  if (body) Object.assign(options, { method: "POST", body: JSON.stringify(body) });
  const response = await fetch(path, options);
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response;
}

function showProblem(text) {
  byId("problem").textContent = text;
  byId("problem").hidden = !text;
}

// Redrawing only what has changed keeps the focus and any selected text.
function drawList(id, items, draw, whenEmpty) {
  const text = JSON.stringify(items);
  if (drawn[id] === text) return;
  drawn[id] = text;
  byId(id).replaceChildren(...(items.length || !whenEmpty ? items.map(draw) : [element("p", "empty", whenEmpty)]));
}

// Questions

function makeCard(question) {
  const note = element("input");
  Object.assign(note, { placeholder: "Note for the model, with No", ariaLabel: "Note for the model", maxLength: 500 });
  const card = element("article", "question");
  const answer = async (scope) => {
    try {
      await call("/api/answer", { id: question.id, scope, note: note.value });
      card.querySelector(".wait").textContent = scope ? `Allowed ${SCOPE_WORDS[scope] ?? "once"}.` : "Refused.";
    } catch (error) {
      card.querySelector(".wait").textContent = error.message;
    }
  };
  const button = (scope, label, key) => {
    const made = element("button", scope === question.scopes[0] ? "first" : "", label, element("kbd", "", key));
    made.dataset.key = key;
    made.ariaLabel = label;
    made.onclick = () => answer(scope);
    return made;
  };
  const buttons = [...question.scopes.map((scope) => button(scope, ...SCOPES[scope])), button(null, "No", "n")];
  note.onkeydown = (event) => event.key === "Enter" && buttons.at(-1).click();
  const facts = [
    ["Who", `${question.command} in ${question.project}`],
    ["Request", question.detail && element("code", "", question.detail)],
    ["Size", question.size],
    ["Login", question.credentials.join(", ")],
    ["Why", question.why],
    ["Grant", question.scopes.length > 1 && element("code", "", question.rule)],
  ].filter(([, value]) => value);
  card.append(
    element("h3", "", `The agent wants to ${question.action}`),
    element("dl", "", ...facts.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)])),
    element("div", "answers", ...buttons, note),
    element("p", "wait quiet"),
  );
  return card;
}

function settle(card) {
  const enable = (on) => card.querySelectorAll("button").forEach((button) => (button.disabled = !on));
  enable(false);
  clearTimeout(card.timer);
  card.timer = setTimeout(() => enable(!card.classList.contains("closed")), SETTLE_MS);
}

function drawQuestions(questions) {
  for (const question of questions) {
    if (!cards.has(question.id)) {
      cards.set(question.id, byId("questions").appendChild(makeCard(question)));
      settle(cards.get(question.id));
    }
    const waiting = question.waiting === 1 ? "The request is" : `${question.waiting} requests are`;
    const later = question.detail ? "Nothing is waiting now. Your answer covers the next try." : "";
    cards.get(question.id).querySelector(".wait").textContent = question.waiting ? `${waiting} waiting.` : later;
  }
  for (const [id, card] of cards) {
    if (!questions.some((question) => question.id === id) && !card.classList.contains("closed")) close(id, card);
  }
  byId("no-questions").hidden = cards.size > 0;
  document.title = questions.length ? `(${questions.length}) dsh-egress` : "dsh-egress";
}

function close(id, card) {
  card.classList.add("closed");
  card.querySelector(".wait").textContent = card.querySelector(".wait").textContent.replace(/.*waiting.*/, "Closed.");
  settle(card);
  setTimeout(() => {
    for (let below = card.nextElementSibling; below; below = below.nextElementSibling) settle(below);
    card.remove();
    cards.delete(id);
    byId("no-questions").hidden = cards.size > 0;
  }, 1200);
}

addEventListener("keydown", (event) => {
  if (event.target.matches("input, select") || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/") {
    event.preventDefault();
    byId("words").focus();
  }
  // The first card, even a closed one, so that a key meant for it never falls on the next.
  const card = event.target.closest(".question") ?? document.querySelector(".question");
  [...(card?.querySelectorAll("button") ?? [])].find((button) => button.dataset.key === event.key)?.click();
});

// Runs, grants and records

function drawRun({ command, project, budget }) {
  const meter = Object.assign(element("meter"), { max: budget.limit || 1, value: budget.spent, ariaLabel: "Read budget" });
  const spent = element("div", "quiet", `Read budget: ${size(budget.spent)} of ${size(budget.limit)} this hour`);
  return element("div", "item", element("div", "", element("b", "", command), ` in ${lastName(project)}`, meter, spent));
}

function drawGrant(grant) {
  const revoke = element("button", "", "Revoke");
  revoke.onclick = () => call("/api/revoke", { id: grant.id }).catch((error) => showProblem(error.message));
  const where = grant.scope === "always" ? "always" : `${SCOPE_WORDS[grant.scope]}: ${lastName(grant.project)}`;
  const text = element("div", "", grant.action, element("div", "quiet", where));
  text.title = grant.rule;
  return element("div", "item", text, revoke);
}

function drawRecord(record) {
  const isRequest = !["ask", "answer"].includes(record.verdict);
  const what = isRequest
    ? element("span", "what", `${record.method ?? "?"} `, element("b", "", record.destination), record.path)
    : element("span", "what", record.message);
  what.title = what.textContent;
  const sizes = [record.status, record.bytes_out && `↑ ${size(record.bytes_out)}`, record.bytes_in && `↓ ${size(record.bytes_in)}`];
  return element(
    "div",
    "record",
    element("span", "quiet", clock(record.time)),
    element("span", `verdict ${record.verdict in VERDICTS ? record.verdict : "error"}`, VERDICTS[record.verdict] ?? "failed"),
    what,
    element("span", "size quiet", sizes.filter(Boolean).join("  ")),
    isRequest && record.message && element("div", "note quiet", record.message),
    record.remedy && element("div", "note quiet", element("code", "", record.remedy)),
    record.removed && element("div", "note quiet", `Removed ${record.removed}`),
  );
}

function drawRunChoices(runs) {
  const select = byId("run");
  if (document.activeElement === select) return;
  const chosen = select.value;
  const label = ({ run, first, requests, refused }) => {
    const name = liveRuns.find((live) => live.run === run)?.command ?? new Date(first).toLocaleDateString();
    return `${name} ${clock(first)} · ${requests.toLocaleString()} requests${refused ? `, ${refused} refused` : ""}`;
  };
  select.replaceChildren(new Option("All runs", ""), ...runs.map((run) => new Option(label(run), run.run)));
  select.value = chosen;
}

let isLoading = false;
let isStale = false;

async function loadRecords() {
  isStale = true;
  if (isLoading) return;
  isLoading = true;
  try {
    while (isStale) {
      isStale = false;
      const filters = { words: byId("words").value, verdict: byId("verdict").value, run: byId("run").value };
      const found = await (await call(`/api/records?${new URLSearchParams({ ...filters, limit })}`)).json();
      drawList("records", found.records, drawRecord);
      drawList("removed", found.removed, ([name, n]) => element("div", "item", element("span", "", name), `${n}×`), "Nothing so far.");
      drawRunChoices(found.runs);
      for (const [verdict, id] of [["allow", "allowed"], ["deny", "refused"], ["error", "failed"]]) {
        byId(id).textContent = (found.verdicts[verdict] ?? 0).toLocaleString();
      }
      byId("more").hidden = !found.has_more;
      byId("no-records").hidden = found.records.length > 0;
      byId("no-records").textContent = Object.values(filters).some(Boolean) ? "No request matches." : "No requests yet.";
    }
  } catch {
    // The status line says that the console is away.
  } finally {
    isLoading = false;
  }
}

for (const id of ["words", "verdict", "run"]) {
  byId(id).oninput = () => {
    limit = PAGE;
    loadRecords();
  };
}
byId("more").onclick = () => {
  limit += 4 * PAGE;
  loadRecords();
};

async function follow() {
  const lines = (await call("/api/state")).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  let records = -1;
  for (let part = await lines.read(); !part.done; part = await lines.read()) {
    const whole = (unfinished + part.value).split("\n");
    unfinished = whole.pop();
    if (!whole.length) continue;
    const state = JSON.parse(whole.at(-1));
    liveRuns = state.runs;
    Object.assign(byId("status"), { textContent: "Live", className: "quiet live" });
    showProblem(state.problem);
    drawQuestions(state.questions);
    drawList("runs", state.runs, drawRun, "Nothing is running. Start with: dsh-egress run -- dsh web");
    drawList("grants", state.grants, drawGrant, "None. What you allow for a run, a project or always is listed here.");
    if (records !== state.records) loadRecords();
    records = state.records;
  }
}

(async () => {
  for (;;) {
    await follow().catch((error) => error.status === 403 && showProblem(error.message));
    Object.assign(byId("status"), { textContent: "Reconnecting… Is `dsh-egress console` running?", className: "quiet" });
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
})();
