// What an answer means for the money. A card outlives its moment, so it speaks in the past tense.

const RETRY = "It may have been paid. Retry to find out.";

/** The verdict on each outcome, and its meaning where that never varies. */
export const OUTCOMES = {
  unsent: ["Not sent"],
  waiting: ["Waiting", "The request is on its way."],
  paid: ["Paid", "The bank paid it out."],
  refused: ["Refused", "The bank refused it, so the money was to be returned."],
  replayed: ["Replayed"],
  duplicate: ["Duplicate", "Another copy had the key just then, so this one did nothing."],
  mismatch: ["Mismatch", "The key belongs to another request. No money moved."],
  held: ["Held", "The bank gave no answer, so the money was held. Retry to learn how it ends."],
  review: ["Needs review", "It was refused or cut short. A person must check how it ended."],
  forgotten: ["Already done", "This key ran before, but its answer was not kept. See the ledger."],
  rejected: ["Rejected"],
  lost: ["Lost", `The answer was thrown away. ${RETRY}`],
  silent: ["No answer", `The server did not answer. ${RETRY}`],
  unknown: ["Unknown", `The server failed to say what happened. ${RETRY}`],
};

/** The outcomes that leave a payment's fate open, so that their cards offer a retry. */
export const OPEN = ["held", "lost", "silent", "unknown"];
/** The outcomes of a request that went to the bank, and so has used up its key. */
export const RAN = ["paid", "refused", "held"];

const BY_CODE = {
  IDEMPOTENCY_KEY_IN_PROGRESS: "duplicate",
  IDEMPOTENCY_KEY_REUSED: "mismatch",
  IDEMPOTENCY_OUTCOME_UNKNOWN: "review",
  IDEMPOTENCY_RESPONSE_NOT_STORED: "forgotten",
  PAYOUT_HELD: "held",
  PAYOUT_REFUSED: "refused",
};

/** Whatever is not recognised is unknown: a proxy's error page says nothing about the money. */
export function outcomeOf(answer) {
  const { status, body, replayed } = answer;
  if (!status) return { outcome: "silent" };
  if (status === 201 && body.status === "paid") {
    const wire = `payout ${body.id.slice(0, 8)} paid`;
    if (!replayed) return { status, outcome: "paid", wire };
    const meaning = "It was already paid. This copy moved no money.";
    return { status, outcome: "replayed", meaning, wire: `${wire} · Idempotent-Replayed: true` };
  }
  const wire = body.code;
  if (body.code in BY_CODE) return { status, outcome: BY_CODE[body.code], wire };
  if (!isRejection(answer)) return { status, outcome: "unknown", wire };
  const meaning = `${troubleWith(answer)} This request moved no money.`;
  return { status, outcome: "rejected", meaning, wire };
}

/** Why a request got no result. */
export function troubleWith(answer) {
  if (!answer.status) return "The server did not answer.";
  if (answer.status === 401) return "Open the link that the demo printed, with its API key.";
  if (isRejection(answer)) return answer.body.detail;
  return `The server's answer (HTTP ${answer.status}) was of no use.`;
}

// The API's own refusals. Any other 5xx may have come after the money moved.
const isRejection = ({ status, body }) =>
  body.code && body.detail && (status < 500 || body.code === "NO_PROVIDER");
