from datetime import datetime, timedelta, timezone

from hypothesis import given, strategies as st

from tallystick.contract import instants

ZONES = st.integers(-1439, 1439).map(lambda minutes: timezone(timedelta(minutes=minutes)))


@given(st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1), timezones=ZONES))  # noqa: DTZ001
def test_agrees_with_datetime(moment):
    instant = instants.parse(moment.isoformat())
    assert instant == instants.from_datetime(moment)
    assert instants.to_datetime(instant) == moment
    assert instants.parse(instants.to_text(instant)) == instant - instant % instants.MILLISECOND


def test_what_rfc_3339_allows_and_datetime_does_not():
    assert instants.parse("2016-12-31T23:59:60Z") == instants.parse("2017-01-01t00:00:00z")
    assert instants.parse("1970-01-01T00:00:00.0000000019Z") == 1
    assert instants.parse("0001-01-01T00:00:00Z") - instants.parse("0000-01-01T00:00:00Z") == 366 * 24 * instants.HOUR
