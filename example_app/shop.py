"""A server-rendered guest checkout, which a double-click, a reload or Back cannot repeat."""

from uuid import UUID, uuid4

from flask import Blueprint, current_app, flash, redirect, render_template, session, url_for
from flask.typing import ResponseReturnValue
from flask_wtf import FlaskForm
from sqlalchemy import select
from sqlalchemy.orm import Mapped, mapped_column
from wtforms import EmailField, IntegerField
from wtforms.validators import InputRequired, Length, NumberRange, Regexp

from flask_idem import idempotent, policies
from flask_idem.forms import IdempotencyField

from .database import MAX_TEXT, Model
from .errors import Refusal
from .extensions import db

PRICE = 1800

blueprint = Blueprint("shop", __name__, url_prefix="/shop")


class Purchase(Model):
    __tablename__ = "purchases"

    id: Mapped[int] = mapped_column(primary_key=True)
    customer_id: Mapped[UUID] = mapped_column(index=True)
    email: Mapped[str]
    quantity: Mapped[int]
    total: Mapped[int]


class CheckoutForm(FlaskForm):  # type: ignore[misc]
    idempotency_key = IdempotencyField()
    email = EmailField(
        "E-mail",
        [
            InputRequired(),
            Length(max=MAX_TEXT),
            Regexp(r"[!-~]+@[\w-]+(\.[\w-]+)+\Z", message="Use an address like ann@example.com."),
        ],
    )
    quantity = IntegerField("Tickets", [InputRequired(), NumberRange(1, 10)], default=1)


@blueprint.before_request
def require_secret_key() -> None:
    if not current_app.secret_key:
        raise Refusal(501, "NO_SECRET_KEY", "The shop is off until SECRET_KEY is set.")


@blueprint.get("/")
def checkout() -> str:
    return render_template("shop/checkout.html", form=CheckoutForm(), price=PRICE)


# Not the form's own URL: a POST to that would drop the page, and its key, from the browser's cache.
@blueprint.post("/orders")
@idempotent(policy=policies.FORM, commit=True)
def place_order() -> ResponseReturnValue:
    form = CheckoutForm()
    if not form.validate():
        return render_template("shop/checkout.html", form=form, price=PRICE), 422

    # This logs a guest in. A duplicate gets the same login, flash and redirect.
    customer_id = session.setdefault("customer_id", uuid4())
    purchase = Purchase(customer_id=customer_id, total=PRICE * form.quantity.data)
    form.populate_obj(purchase)
    db.session.add(purchase)
    db.session.flush()
    flash(f"Thank you. Order {purchase.id} is confirmed.")
    return redirect(url_for(".orders"), 303)


@blueprint.get("/orders")
def orders() -> str:
    own = select(Purchase).filter_by(customer_id=session.get("customer_id"))
    purchases = db.session.scalars(own.order_by(Purchase.id.desc()).limit(100)).all()
    return render_template("shop/orders.html", purchases=purchases)
