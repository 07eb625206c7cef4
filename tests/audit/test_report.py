from html.parser import HTMLParser

from dsh_egress.audit.report import OTHERS, Tally, render
from dsh_egress.model.record import Record

HOSTILE = '<script>alert(1)</script>"><img src=x>\u202e{{7*7}}'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_traffic_stays_text_and_the_page_loads_nothing():
    fields = dict.fromkeys(("reason", "rule", "policy", "method", "host", "path", "address", "message"), HOSTILE)
    page = Page(render([Record(time="2027-01-01T00:00" + HOSTILE, verdict="deny", removed=(HOSTILE,), **fields)]))
    assert not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href"}
    assert HOSTILE.replace("\u202e", "\\u202e") in page.text


def test_empty_log_gives_a_page():
    assert "The log holds no records" in render([])


def test_totals_stay_exact_while_the_tables_stay_bounded():
    tally = Tally()
    for n in range(60_000):
        time = f"2027-{n % 12 + 1:02}-{n // 12 % 28 + 1:02}T{n // 336 % 24:02}:{n // 8064:02}:00Z"
        tally.add(
            Record(time=time, verdict="deny" if n % 3 else "allow", reason="not_listed", host=f"h{n}.test", bytes_in=2)
        )
    bars = tally.bars()
    assert (len(tally.destinations), tally.destinations[OTHERS].bytes_in) == (20_001, 80_000)
    assert (len(bars) <= 96, sum(bar[1] for bar in bars), sum(bar[2] for bar in bars)) == (True, 20_000, 40_000)
