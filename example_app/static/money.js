// Amounts are whole cents, so no sum passes through a fraction on its way to the server.

const MOST = 1_000_000_00;
// "1,000" is a thousand to some and one to others, so commas group only before a decimal point.
const AMOUNT = /^(\d*|[1-9]\d{0,2}(?:,\d{3})+(?=\.))(?:[.,](\d{0,2}))?$/;

export const money = (cents) => (cents / 100).toLocaleString("en", { minimumFractionDigits: 2 });

export const AMOUNT_HELP =
  `Type an amount from 0.01 to ${money(MOST)} with at most two decimals, such as 1.50 or 1,50.`;

/** The cents that a person means by this text, or null if that is in any doubt. */
export function centsIn(text) {
  const [, units = "", decimals = ""] = AMOUNT.exec(text.trim()) ?? [];
  const cents = Number(units.replaceAll(",", "") + decimals.padEnd(2, "0"));
  return cents >= 1 && cents <= MOST ? cents : null;
}
