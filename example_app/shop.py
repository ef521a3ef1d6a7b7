"""Serves a guest checkout whose order a double-click, a reload or Back cannot repeat."""

from uuid import UUID, uuid4

from flask import Blueprint, Response, current_app, redirect, render_template, session, url_for
from flask.typing import ResponseReturnValue
from flask_wtf import FlaskForm
from sqlalchemy import select
from sqlalchemy.orm import Mapped, mapped_column
from wtforms import EmailField, IntegerField
from wtforms.validators import InputRequired, Length, NumberRange, Regexp

from flask_idem import IdempotencyError, idempotent, policies
from flask_idem.forms import IdempotencyField

from .database import Model, text_of
from .errors import Refusal
from .extensions import db, idem

PRICE = 1800
MAX_EMAIL = 254  # No longer address can receive mail.

blueprint = Blueprint("shop", __name__, url_prefix="/shop")


class Purchase(Model):
    __tablename__ = "purchases"

    id: Mapped[int] = mapped_column(primary_key=True)
    customer_id: Mapped[UUID] = mapped_column(index=True)
    email: Mapped[str] = mapped_column(text_of(MAX_EMAIL))
    quantity: Mapped[int]
    total: Mapped[int]


class CheckoutForm(FlaskForm):  # type: ignore[misc]
    idempotency_key = IdempotencyField()
    email = EmailField(
        "E-mail",
        [
            InputRequired(),
            Length(max=MAX_EMAIL, message="An address has at most %(max)d characters."),
            Regexp(r"[!-~]+@[\w-]+(\.[\w-]+)+\Z", message="Use an address like ann@example.com."),
        ],
    )
    quantity = IntegerField(
        "Tickets",
        [
            InputRequired(),
            NumberRange(1, 10, "Type a whole number from 1 to 10, with no decimals."),
        ],
        default=1,
    )


@blueprint.before_request
def identify_customer() -> None:
    """Give a guest an id before any order, since the answer to an order may never arrive."""
    if not current_app.secret_key:
        raise Refusal(501, "NO_SECRET_KEY", "The shop is off until SECRET_KEY is set.")
    session.setdefault("customer_id", uuid4())


@blueprint.get("/")
def start() -> ResponseReturnValue:
    return redirect(url_for(".checkout", checkout_id=uuid4()))


@blueprint.get("/checkout/<uuid:checkout_id>")
def checkout(checkout_id: UUID) -> str:
    return render_template("shop/checkout.html", form=CheckoutForm(), price=PRICE)


# The form posts to another URL than its own. A POST to its own would drop the page, and so its key,
# from the browser's cache.
@blueprint.post("/checkout/<uuid:checkout_id>/order")
@idempotent(policy=policies.FORM, commit=True)
def place_order(checkout_id: UUID) -> ResponseReturnValue:
    form = CheckoutForm()
    if not form.validate():
        return render_template("shop/checkout.html", form=form, price=PRICE), 422

    customer_id = session["customer_id"]

    def buy() -> int:
        purchase = Purchase(customer_id=customer_id, total=PRICE * form.quantity.data)
        form.populate_obj(purchase)
        db.session.add(purchase)
        db.session.flush()
        return purchase.id

    # Once this page has been loaded again, as in a second tab, Back may show it with a new key.
    # The id in its address stays the same, but an address can be shared, so the customer counts.
    order = (customer_id, checkout_id, form.quantity.data, form.email.data)
    number, ran = idem.once("order", order, buy)
    location = url_for(".orders", number=number)
    return redirect(location if ran else sent_again(location), 303)


def sent_again(location: str) -> str:
    """Return the address of an order's page for someone who has sent its form again."""
    return location.partition("?")[0] + "?again"


@blueprint.after_request
def explain_a_prompt_resend(response: Response) -> Response:
    if "Idempotent-Replayed" in response.headers and response.location:
        response.location = sent_again(response.location)
    return response


@blueprint.errorhandler(IdempotencyError)
def explain_a_late_resend(error: IdempotencyError) -> ResponseReturnValue:
    if error.reason == "already_sent" and error.link:
        return redirect(sent_again(error.link), 303)
    return error


@blueprint.get("/orders")
@blueprint.get("/orders/<int:number>")
def orders(number: int | None = None) -> str:
    """List the customer's orders. The page confirms order `number` only if it is among them."""
    own = select(Purchase).filter_by(customer_id=session["customer_id"])
    purchases = db.session.scalars(own.order_by(Purchase.id.desc())).all()
    return render_template("shop/orders.html", purchases=purchases, number=number)


@blueprint.get("/<path:_address>")
def not_found(_address: str) -> ResponseReturnValue:
    return render_template("shop/not_found.html"), 404
