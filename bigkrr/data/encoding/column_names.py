"""What a column's name says of it: that it is an ID, or a time or place along an axis."""

import re

THINGS = (
    "row|record|rec|line|entry|item|obs|observation|sample|case|order|invoice|ticket|transaction|serial|seq|sequence|"
    "customer|cust|client|user|member|account|patient|subject|participant|respondent|student|employee|person|"
    "passenger|product|listing|house|parcel|loan|policy|claim|booking|session|event|object|ref|reference|unique|s|sl|sr"
)
NAMED_AS_ID = re.compile(
    r"(.* )?(id|uid|uuid|guid|key|pk|identifier)( \d+)?|.* id .*|[fop]id|level 0|unnamed \d+( \d+)?"
    rf"|({THINGS}) ?(id|key|index|idx|number|num|no|nr|code|name)|(id|uuid) ({THINGS}|number|num|no|nr|code)"
    r"|[a-z]{3,}(?<![abmouv])(?<!ac|gr|br)(?<!lip|rap|val|sol)id"  # But not prepaid, centroid, liquid or hybrid.
)
# A measurement may have such a name too, as NO and ID_mm do.
NAMED_AS_COUNTER = re.compile(rf"(.* )?(no|nr|#)|(id|uuid) .*|{THINGS}|instant|index|idx|code|name|counter")
NAMED_AS_AXIS = re.compile(
    r"(.* )?([txyz]|time\w*|(step|tick|frame|epoch|iteration|period|cycle|generation|round|date|year|yr|quarter|month|"
    r"week|day|hour|minute|second|age|depth)s?)( (no|nr|#|index|idx|number|num|since .*|from .*|elapsed))?"
)


def is_named_as_id(name: str) -> bool:
    return bool(NAMED_AS_ID.fullmatch(_words(name))) and not is_named_as_axis(name)


def is_named_as_counter(name: str) -> bool:
    """Whether a column is an ID if its values also look like one."""
    return bool(NAMED_AS_COUNTER.fullmatch(_words(name))) and not is_named_as_axis(name)


def may_be_id(name: str) -> bool:
    return is_named_as_id(name) or is_named_as_counter(name)


def is_named_as_axis(name: str) -> bool:
    return bool(NAMED_AS_AXIS.fullmatch(_words(name)))


def _words(name: str) -> str:
    """customerId, CUSTOMER_ID and "Customer ID." all as "customer id"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=[\d#])", " ", name)
    return " ".join(re.findall(r"[^\W_]+|#", spaced.lower()))
