"""What callers say over an agent."""

import numpy as np


def _split(text: str) -> list[str]:
    return [phrase.strip() for phrase in text.split("|")]


# With how often each is drawn. "mm-hm" and "uh-huh" are also hummed by `sounds.hum`, as synthesisers say them badly.
BACKCHANNELS = {
    "yeah": 22, "okay": 18, "uh-huh": 7, "mm-hm": 6, "right": 8, "yes": 5, "yep": 4, "sure": 4, "all right": 5,
    "oh": 3, "oh, okay": 4, "oh okay": 2, "I see": 2, "got it": 2, "yup": 2, "ah": 1, "hmm": 1, "yeah yeah": 2,
    "oh yeah": 1, "kay": 2, "yah": 2, "aha": 1, "huh": 1, "wow": 1, "cool": 1, "great": 1, "good": 1, "uh": 1, "um": 1,
}  # fmt: skip

# Takeovers often begin like a backchannel.
OPENERS = _split("yeah | yeah | yeah | okay | okay | oh, okay | oh | yes | right | all right | um | uh | sure")

# These claim the floor with nothing after them.
COMMANDS = _split("wait | wait, wait | stop | stop, stop | hold on | hang on | excuse me | sorry | no, no | hello")

STARTS = _split(
    """wait | wait a second | hold on | hang on | stop | no | no no | sorry | excuse me | actually | but | so | well
    | and | listen | look | hello | hi | please | one moment | just a minute | because | pardon me | hey"""
)

CLAUSES = _split(
    """I have a question | I need to change that | I don't think so | I was wondering about | I wanted to ask
    | I already did that | I just want to know | I can't make it then | I'm calling about my bill | I'm not sure
    | I'd like to speak to someone | I've been waiting all week | I think there's a mistake | I said Tuesday
    | I mean the other one | I'll call back later | I guess that depends | I never got the letter | I paid for it
    | can you repeat that | can I ask something | could you slow down | could we do Friday | do you have anything
    | does that include tax | did you get my message | is there a fee for that | is it possible to | are you open
    | will it be ready | would that be cheaper | should I bring it in | have you got my number | may I speak to
    | what do you mean | what about the weekend | what time was that | what's the price | when can I pick it up
    | where do I send it | which one is that | who am I speaking to | why is it so late | how much is that
    | how long will it take | that's not what I said | that's the wrong address | that doesn't work for me
    | that was last month | this is about my order | the thing is that | the problem is the brakes | there's a noise
    | they told me to call | it's under my name | it was supposed to | it keeps turning off | it isn't working
    | my name is Jordan | my number has changed | my account is locked | my wife called earlier | we moved house
    | we need it by Monday | you've got it wrong | you said it was free | you know what I mean | let me check that
    | let me stop you there | let's try the morning | give me a second | tell me the total | put me through to
    | cancel the whole thing | forget about that | make it half past two | just send me an email | not that one
    | before you go on | one more thing | also I need a receipt | maybe next week | only on weekdays | never mind that
    | five five five two one | seven thirty is better | twenty first of March | nobody showed up | someone called me
    | if I pay today | for the second time | about the delivery | as far as I know | at the main office | on the card
    | speak to a person | go back a bit | basically it's broken | honestly I'd rather | unfortunately I can't
    | he said it was done | she gave me a code | last time it was less | tomorrow would be fine | either of those
    | everything is frozen | change my booking | in that case I'll | two of them please | none of that helps"""
)


def backchannel(rng: np.random.Generator) -> str:
    weights = np.array(list(BACKCHANNELS.values()))
    return f"{rng.choice(list(BACKCHANNELS), p=weights / weights.sum())}{rng.choice(list('...!?,'))}"


def takeover(rng: np.random.Generator, opens_as_backchannel: bool, words: int) -> str:
    """The first words of a caller's turn."""
    parts = [rng.choice(CLAUSES), rng.choice(CLAUSES), rng.choice(CLAUSES)]
    if rng.random() < 0.3:
        parts.insert(0, f"{rng.choice(STARTS)}{rng.choice(['', ','])}")
    if opens_as_backchannel:
        parts.insert(0, f"{rng.choice(OPENERS)}{rng.choice(['', ','])}")
    return " ".join(" ".join(parts).split()[:words]).rstrip(",") + str(rng.choice(list(".,?")))
