// A plain client of the operator API. Its API key is the URL's fragment, which no server log sees.

import { AMOUNT_HELP, centsIn, money } from "./money.js";
import { OPEN, OUTCOMES, RAN, outcomeOf, troubleWith } from "./outcomes.js";

const API_KEY = location.hash.slice(1);
const OPENING_BALANCE = 500_00;
const DOUBLE_PRESS_MS = 1000;
const LEDGER_POLL_MS = 2000;
const TIMEOUT_MS = 30_000; // The server itself waits 20 s for the bank.

const $ = (selector) => document.querySelector(selector);
const newKey = () => crypto.randomUUID();

// A browser may withhold storage, or random keys from a page that is not on HTTPS or loopback.
addEventListener("error", ({ error }) => {
  $("#trouble").textContent = `The playground met an error, and may not work. ${error.message}`;
});

// What a reload keeps: the `caller`, this tab's `player` path, and the `last` {key, amount}.
const visit = JSON.parse(sessionStorage.getItem(API_KEY)) ?? {};
let lastPress = {};
let newestEntry = 0; // the id of the ledger's top row

const actions = {
  send: (amount) => pay(paymentFor("send", amount)),
  lose: (amount) => pay(paymentFor("lose", amount), { loseResponse: true }),
  doubleClick(amount) {
    const payment = paymentFor("doubleClick", amount);
    pay(payment);
    pay(payment);
  },
  retry: () => pay(visit.last),
  async change(amount) {
    const { last } = visit;
    if (amount === last.amount) return showUnsent("Type another amount in the Amount field first.");
    const ifItRuns = "The earlier amount had not used up the key, so this one could.";
    const outcome = await pay({ ...last, amount }, { ifItRuns });
    if (RAN.includes(outcome) && last === visit.last) remember({ last: { ...last, amount } });
  },
};

/** A second press, by mouse, key or finger, repeats the payment: it must not make a new key. */
function paymentFor(button, amount) {
  const tooSoon = Date.now() - lastPress.at < DOUBLE_PRESS_MS || $("[data-outcome=waiting]");
  const repeats = tooSoon && button === lastPress.button && amount === visit.last.amount;
  lastPress = { button, at: Date.now() };
  if (!repeats) remember({ last: { key: newKey(), amount } });
  return visit.last;
}

function remember(changes) {
  sessionStorage.setItem(API_KEY, JSON.stringify(Object.assign(visit, changes)));
  showVisit();
}

/** Never throws. No answer has no status, and a body that is not JSON is empty. */
async function call(path, body, key = newKey()) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: {
      Authorization: `Bearer ${API_KEY}`,
      ...(body && { "Content-Type": "application/json", "Idempotency-Key": key }),
    },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch(() => null);
  const json = await response?.json().catch(() => null);
  return {
    ok: Boolean(response?.ok && json),
    status: response?.status,
    replayed: response?.headers.has("Idempotent-Replayed"),
    body: json ?? {},
  };
}

async function pay({ key, amount }, { loseResponse = false, ifItRuns = "" } = {}) {
  const card = newCard(money(amount));
  card.querySelector(".key").textContent = key;
  card.querySelector(".key").parentElement.hidden = false;
  show(card, { outcome: "waiting", status: "…" });
  const answer = await call(`${visit.player}/payouts`, { amount, account: "playground" }, key);
  const result = loseResponse && answer.status ? { outcome: "lost" } : outcomeOf(answer);
  if (ifItRuns && RAN.includes(result.outcome)) {
    result.meaning = `${ifItRuns} ${OUTCOMES[result.outcome][1]}`;
  }
  show(card, result);
  if (OPEN.includes(result.outcome)) offerRetry(card, { key, amount });
  showLedger();
  return result.outcome;
}

function offerRetry(card, payment) {
  const button = card.querySelector("button");
  button.hidden = false;
  // The cards move down at a first click, so a second one may land on another payment's button.
  button.addEventListener("click", ({ detail }) => detail < 2 && pay(payment));
}

function newCard(request) {
  const card = $("#answer").content.firstElementChild.cloneNode(true);
  card.querySelector(".request").textContent = request;
  return card;
}

/** News goes to the top of the list, which the style sheet keeps in sight of the buttons. */
function show(card, { outcome, status = "?", meaning = OUTCOMES[outcome][1], wire = "" }) {
  const [verdict] = OUTCOMES[outcome];
  card.dataset.outcome = outcome;
  for (const [name, text] of Object.entries({ status, verdict, meaning, wire })) {
    card.querySelector(`.${name}`).textContent = text;
  }
  $("#answers").prepend(card);
  $("#answers").scrollTop = 0;
}

function showUnsent(meaning) {
  show(newCard(""), { outcome: "unsent", status: "!", meaning });
}

function showVisit() {
  $("#again").disabled = !visit.last;
  if (visit.last) $("#key").textContent = visit.last.key;
  if (visit.caller) $("#caller").textContent = visit.caller;
}

async function learnCaller() {
  const answer = await call("operator/caller");
  if (answer.ok) remember({ caller: answer.body.caller });
}

async function showLedger() {
  const answer = await call(`${visit.player}/entries`);
  $("#stale").textContent = answer.ok ? "" : `This may be out of date. ${troubleWith(answer)}`;
  const entries = answer.body;
  if (!answer.ok || entries[0].id <= newestEntry) return; // A later look may overtake this one.
  newestEntry = entries[0].id;
  $("#balance").textContent = money(entries[0].balance);
  $("#entries").replaceChildren();
  for (const { kind, amount, balance } of entries) {
    const row = $("#entries").insertRow();
    for (const text of [kind, money(amount), money(balance)]) row.insertCell().textContent = text;
  }
}

/** The server also moves money by itself, as when a task makes a refund. */
async function keepLedgerFresh() {
  if (!visit.caller) learnCaller();
  if (!document.hidden) await showLedger();
  setTimeout(keepLedgerFresh, LEDGER_POLL_MS);
}

async function openAccount() {
  const created = await call("operator/players", { name: "Playground player" });
  const player = `operator/players/${created.body.id}`;
  const deposit = { amount: OPENING_BALANCE };
  const answer = created.ok ? await call(`${player}/deposits`, deposit) : created;
  if (answer.ok) remember({ player });
  else $("#trouble").textContent = `This page has no account to use. ${troubleWith(answer)}`;
}

$("#payment").addEventListener("submit", (event) => {
  event.preventDefault();
  const { name } = event.submitter;
  const amount = centsIn($("#amount").value);
  if (amount || name === "retry") actions[name](amount);
  else showUnsent(AMOUNT_HELP);
});
// Enter held down is one press.
$("#payment").addEventListener("keydown", (event) => {
  if (event.repeat && event.key === "Enter") event.preventDefault();
});
addEventListener("hashchange", () => location.reload());

if (!visit.player) await openAccount();
if (visit.last) $("#amount").value = money(visit.last.amount);
if (visit.player) {
  $("#controls").disabled = false;
  showVisit();
  keepLedgerFresh();
}
