-- A history in format 1. Every later release must open it.
BEGIN TRANSACTION;
CREATE TABLE events (id UNIQUE, machine, began, ended, payload);
INSERT INTO "events" VALUES('a','pump',1800000000.0,NULL,'{"machine":"pump","time":"2027-01-15T08:00:00.000Z","replay":false,"id":"a","seq":0,"change":"started","active":false,"level":"alarm","start":"2027-01-15T08:00:00.000Z","end":null,"cause":"sound","peak_score":null,"view":null,"bands_hz":[],"resembles":null,"nearest":null,"acknowledged":false,"shelved":false,"shadow":false,"test":false,"mark":null,"note":null}');
CREATE TABLE health (machine, time, payload);
INSERT INTO "health" VALUES('pump',1800000000.0,'{"machine":"pump","time":"2027-01-15T08:00:00.000Z","replay":false,"ok":true,"status":"ok","reason":"","state":"unknown"}');
CREATE TABLE machines (id PRIMARY KEY);
INSERT INTO "machines" VALUES('pump');
CREATE TABLE outbox (destination, key, machine, kind, payload, UNIQUE (destination, key));
INSERT INTO "outbox" VALUES('json',1,'pump','event','{"machine":"pump","time":"2027-01-15T08:00:00.000Z","replay":false,"id":"a","seq":0,"change":"started","active":false,"level":"alarm","start":"2027-01-15T08:00:00.000Z","end":null,"cause":"sound","peak_score":null,"view":null,"bands_hz":[],"resembles":null,"nearest":null,"acknowledged":false,"shelved":false,"shadow":false,"test":false,"mark":null,"note":null}');
CREATE TABLE saved (key PRIMARY KEY, value);
INSERT INTO "saved" VALUES('event_seq','1');
CREATE TABLE scores_1 (machine, time, windows, off, scored, total, peak);
INSERT INTO "scores_1" VALUES('pump',1800000000,1,0,1,1.5,1.5);
CREATE TABLE scores_60 (machine, time, windows, off, scored, total, peak);
CREATE TABLE scores_600 (machine, time, windows, off, scored, total, peak);
CREATE INDEX health_of_machine ON health (machine);
COMMIT;
PRAGMA user_version = 1;
