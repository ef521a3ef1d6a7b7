// What an answer means for the money. A card outlives its moment, so it speaks in the past tense.

const RETRY = "It may have been paid. Retry to find out.";

/** The verdict on each outcome, and its meaning where that never varies. */
export const OUTCOMES = {
  unsent: ["Not sent"],
  waiting: ["Waiting", "No answer has come yet."],
  paid: ["Paid", "The bank paid it out."],
  refused: ["Refused", "The bank refused it, so the money was to be returned."],
  replayed: ["Replayed"],
  duplicate: ["Duplicate", "The key was in use just then, so this copy did nothing."],
  mismatch: ["Mismatch", "The key belongs to another request. This one moved no money."],
  held: ["Held", `No usable answer came from the bank, so the money was held. ${RETRY}`],
  review: ["Needs review", "The answer does not say whether it was paid. A person must check."],
  forgotten: ["Key used", "The first answer was not kept, so it may or may not have been paid."],
  rejected: ["Rejected"],
  lost: ["Lost", `The answer was thrown away. ${RETRY}`],
  silent: ["No answer", `No answer arrived. ${RETRY}`],
  unknown: ["Unknown", `The answer did not say what happened. ${RETRY}`],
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
    const wire = `payout ${body.id ?? "with no id"}`;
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
  if (!answer.status) return "No answer arrived.";
  if (answer.status === 401) return "Open the link that the demo printed, with its API key.";
  if (isRejection(answer)) return answer.body.detail;
  return `The answer (HTTP ${answer.status}) was of no use.`;
}

// The API's own refusals. Any other 5xx may have come after the money moved.
const isRejection = ({ status, body }) =>
  body.code && body.detail && (status < 500 || body.code === "NO_PROVIDER");
