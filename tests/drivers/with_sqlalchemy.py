"""SQLAlchemy's ORM and Alembic with their defaults, on PyMySQL."""

import sys
import tempfile
from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import String, create_engine, func, inspect, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from rounds import through_a_rotation

REVISIONS = {
    "items": (
        None,
        "op.create_table('items', sa.Column('id', sa.Integer, primary_key=True), "
        "sa.Column('name', sa.String(30), unique=True))",
        "op.drop_table('items')",
    ),
    "price": ("items", "op.add_column('items', sa.Column('price', sa.Integer))", "op.drop_column('items', 'price')"),
}


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(String(30))


def create_project(folder, url):
    config = Config(folder / "alembic.ini")
    command.init(config, str(folder / "migrations"))
    config = Config(folder / "alembic.ini")
    config.set_main_option("sqlalchemy.url", url)
    for name, (before, up, down) in REVISIONS.items():
        (folder / "migrations" / "versions" / f"{name}.py").write_text(
            f"import sqlalchemy as sa\nfrom alembic import op\nrevision, down_revision = {name!r}, {before!r}\n"
            f"def upgrade(): {up}\ndef downgrade(): {down}\n"
        )
    return config


def main(folder, url):
    config, engine = create_project(folder, url), create_engine(url)

    def value(expression):
        with engine.connect() as connection:
            return connection.scalar(select(expression))

    for turn in through_a_rotation(lambda: value(func.current_user())):
        command.upgrade(config, "head")
        assert [column["name"] for column in inspect(engine).get_columns("items")] == ["id", "name", "price"]
        with Session(engine) as session:
            session.add(item := Item(name=f"item {turn}"))
            session.commit()
            try:
                with session.begin_nested():
                    session.add(Item(name=item.name))
                raise AssertionError("the duplicate went in")
            except IntegrityError:
                assert session.get(Item, item.id).name == f"item {turn}"
        assert value(func.count(Item.id)) == turn + 1
        command.downgrade(config, "items")


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch), sys.argv[1].replace("mysql://", "mysql+pymysql://"))
