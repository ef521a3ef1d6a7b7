// A plain client of the operator API. Its API key is the URL's fragment, which no server log sees.

const OPENING_BALANCE = 50000;

const OUTCOMES = {
  paid: ["Paid", "The view ran, and the money moved."],
  replayed: ["Replayed", "The stored answer came back. No money moved."],
  running: ["In progress", "The other copy is still running. This one did nothing."],
  mismatch: ["Mismatch", "The key belongs to another request. No money moved."],
  lost: ["Lost", "Was it paid? The caller cannot know, but it can retry."],
  failed: ["Failed"],
};
const ERRORS = { IDEMPOTENCY_KEY_IN_PROGRESS: "running", IDEMPOTENCY_KEY_REUSED: "mismatch" };

const $ = (selector) => document.querySelector(selector);
const money = (cents) => (cents / 100).toLocaleString("en", { minimumFractionDigits: 2 });
const newKey = () => crypto.randomUUID();
const short = (key) => key.slice(0, 8);

let player; // the path of this visit's player
let last; // the latest payment: {key, amount}
let newestEntry = 0; // the id of the ledger's top row

const actions = {
  send: () => pay(newPayment()),
  doubleClick: () => Promise.all([pay(newPayment()), pay(last)]),
  lose: () => pay(newPayment(), { loseResponse: true }),
  retry: () => pay(last),
  change: () => pay({ ...last, amount: last.amount + 1000 }),
};

function call(path, body, key = newKey()) {
  const headers = { Authorization: `Bearer ${location.hash.slice(1)}` };
  if (!body) return fetch(path, { headers });
  return fetch(path, {
    method: "POST",
    headers: { ...headers, "Content-Type": "application/json", "Idempotency-Key": key },
    body: JSON.stringify(body),
  });
}

async function resultOf(sent) {
  const response = await sent;
  const body = await response.json();
  if (response.status === 401) {
    throw new Error("Open the link that the demo printed. It ends in # and an API key.");
  }
  if (!response.ok) throw new Error(body.detail);
  return body;
}

function newPayment() {
  last = { key: newKey(), amount: Math.round($("#amount").valueAsNumber * 100) };
  $("#key").textContent = short(last.key);
  $("#again").disabled = false;
  return last;
}

async function pay({ key, amount }, { loseResponse = false } = {}) {
  const answer = $("#answer").content.firstElementChild.cloneNode(true);
  answer.querySelector(".request").textContent = `${money(amount)} · key ${short(key)}`;
  $("#answers").prepend(answer);

  const sent = call(`${player}/payouts`, { amount, account: "playground" }, key);
  const response = await sent.catch(() => null);
  showAnswer(answer, response && !loseResponse ? await read(response) : { outcome: "lost" });
}

async function read(response) {
  const { status, ok, headers } = response;
  const body = await response.json();
  if (!ok) {
    return { status, outcome: ERRORS[body.code] ?? "failed", wire: body.code, detail: body.detail };
  }
  const wire = `payout ${short(body.id)} ${body.status}`;
  return headers.has("Idempotent-Replayed")
    ? { status, outcome: "replayed", wire: `${wire} · Idempotent-Replayed: true` }
    : { status, outcome: "paid", wire };
}

function showAnswer(answer, { outcome, status = "?", wire = "", detail }) {
  const [verdict, meaning = detail] = OUTCOMES[outcome];
  answer.dataset.outcome = outcome;
  for (const [name, text] of Object.entries({ status, verdict, meaning, wire })) {
    answer.querySelector(`.${name}`).textContent = text;
  }
}

async function showLedger() {
  const entries = await resultOf(call(`${player}/entries`));
  if (entries[0].id < newestEntry) return; // A later look has overtaken this one.
  newestEntry = entries[0].id;
  $("#balance").textContent = money(entries[0].balance);
  $("#entries").replaceChildren();
  for (const { kind, amount, balance } of entries) {
    const row = $("#entries").insertRow();
    for (const text of [kind, money(amount), money(balance)]) row.insertCell().textContent = text;
  }
}

async function openAccount() {
  const { id } = await resultOf(call("operator/players", { name: "Playground player" }));
  player = `operator/players/${id}`;
  await resultOf(call(`${player}/deposits`, { amount: OPENING_BALANCE }));
  $("#controls").disabled = false;
}

async function perform(action) {
  try {
    await action();
    await showLedger();
    $("#trouble").hidden = true;
  } catch (error) {
    $("#trouble").textContent = error.message;
    $("#trouble").hidden = false;
  }
}

$("#payment").addEventListener("submit", (event) => {
  event.preventDefault();
  perform(actions[event.submitter.name]);
});
// The second half of a real double-click repeats the payment. It must not make a new key.
$("#payment").addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button")) {
    event.preventDefault();
    if (last && event.target.closest("[name=send]")) perform(actions.retry);
  }
});
addEventListener("hashchange", () => location.reload());
perform(openAccount);
