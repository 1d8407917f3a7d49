BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0002');
CREATE TABLE events (
	job INTEGER NOT NULL, 
	seq BIGINT NOT NULL, 
	type TEXT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (job, seq), 
	FOREIGN KEY(job) REFERENCES jobs (number) ON DELETE CASCADE
);
INSERT INTO "events" VALUES(1,1,'status','{"seq":1,"time":1798219016.060842,"type":"status","status":"running","reason":null,"step":0,"total_steps":null,"workers":null,"user_error":false}');
INSERT INTO "events" VALUES(1,2,'eval','{"seq":2,"time":1798219016.0608726,"type":"eval","step":0,"sources":{"training":{"loss":2.5,"loss_tokens":40}}}');
INSERT INTO "events" VALUES(1,3,'mix','{"seq":3,"time":1798219016.0608847,"type":"mix","step":1,"weights":{"training":1.0},"reason":"From the spec.","measured_step":null,"rises":{},"learning_rate_factor":1.0}');
INSERT INTO "events" VALUES(1,4,'step','{"seq":4,"time":1798219016.060905,"type":"step","step":1,"loss":1.0,"grad_norm":1.0,"learning_rate":0.0001,"seconds":1.0,"tokens":20,"loss_tokens":10,"batch_digest":"d","sources":{"client":{"examples":1,"tokens":20,"loss_tokens":10,"loss":1.0,"weight":1.0}},"progress":0.1,"epochs":0.0,"eta_seconds":9.0,"skipped":false,"data_seconds":0.0,"compute_seconds":0.0,"peak_memory_bytes":0}');
INSERT INTO "events" VALUES(1,5,'notice','{"seq":5,"time":1798219016.060917,"type":"notice","level":"warning","message":"A notice.","step":null}');
INSERT INTO "events" VALUES(1,6,'checkpoint','{"seq":6,"time":1798219016.0684187,"type":"checkpoint","step":1,"path":"checkpoints/step-1","bytes":0}');
INSERT INTO "events" VALUES(1,7,'status','{"seq":7,"time":1798219016.0865216,"type":"status","status":"succeeded","reason":null,"step":null,"total_steps":null,"workers":null,"user_error":false}');
INSERT INTO "events" VALUES(5,1,'step','{"seq":1,"time":1798219016.2916126,"type":"step","step":1,"loss":1.0,"grad_norm":1.0,"learning_rate":0.0001,"seconds":1.0,"tokens":20,"loss_tokens":10,"batch_digest":"d","sources":{"client":{"examples":1,"tokens":20,"loss_tokens":10,"loss":1.0,"weight":1.0}},"progress":0.1,"epochs":0.0,"eta_seconds":9.0,"skipped":false,"data_seconds":0.0,"compute_seconds":0.0,"peak_memory_bytes":0}');
CREATE TABLE files (
	number INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	id TEXT NOT NULL, 
	team TEXT NOT NULL, 
	state TEXT NOT NULL, 
	filename TEXT NOT NULL, 
	stored_name TEXT NOT NULL, 
	is_folder BOOLEAN NOT NULL, 
	purpose TEXT NOT NULL, 
	size BIGINT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	touched_at DOUBLE NOT NULL, 
	CONSTRAINT files_by_id UNIQUE (id)
);
INSERT INTO "files" VALUES(1,'file-9a63e7c62ea33a7e','default','ready','données.jsonl','donn_es.jsonl',0,'fine-tune',4,1.79821901586370015146e+09,1.79821901587945508953e+09);
CREATE TABLE jobs (
	number INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	id TEXT NOT NULL, 
	team TEXT NOT NULL, 
	created_by TEXT, 
	spec JSON NOT NULL, 
	fine_tuning JSON, 
	idempotency_key TEXT, 
	request_digest TEXT, 
	status TEXT NOT NULL, 
	reason TEXT, 
	user_error BOOLEAN NOT NULL, 
	wish TEXT NOT NULL, 
	stop_requested BOOLEAN NOT NULL, 
	deleted BOOLEAN NOT NULL, 
	device TEXT, 
	attempt INTEGER NOT NULL, 
	submitted BOOLEAN NOT NULL, 
	attempt_first_seq BIGINT NOT NULL, 
	losses INTEGER NOT NULL, 
	token_hash TEXT, 
	last_seq BIGINT NOT NULL, 
	step BIGINT NOT NULL, 
	trained_tokens BIGINT, 
	progress DOUBLE NOT NULL, 
	eta_seconds DOUBLE, 
	created_at DOUBLE NOT NULL, 
	started_at DOUBLE, 
	finished_at DOUBLE, output TEXT, heard_at DOUBLE, 
	CONSTRAINT jobs_by_id UNIQUE (id), 
	CONSTRAINT jobs_by_idempotency_key UNIQUE (team, idempotency_key)
);
INSERT INTO "jobs" VALUES(1,'job-2d2247e4e711183d','default','operator','{"model": {"path": "tests/model"}, "sources": [{"name": "training", "path": "file-9a63e7c62ea33a7e", "holdout": 0}], "eval": {"select": "last"}}','{"model": "tests/model", "training_file": "file-9a63e7c62ea33a7e", "metadata": {"owner": "qa"}}',NULL,'944e7dee6e32dcf4d35bccc1bd07ab7e050b1b918835bd3f77f5777894c0e387','succeeded',NULL,0,'run',0,0,'cpu',1,1,1,0,NULL,7,1,200,1.0,NULL,1.7982190159718084336e+09,1000000001.0,1000000002.0,NULL,NULL);
INSERT INTO "jobs" VALUES(2,'job-466837e93b7ceace','default',NULL,'{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,NULL,'1796a1cf610c856cc976269701e6b98d44c6a62300795b9cb13b483260be413b','failed','The source client is empty.',1,'run',0,0,'cpu',1,1,1,0,NULL,0,0,NULL,0.0,NULL,1.79821901612392783158e+09,1000000003.0,1000000004.0,NULL,NULL);
INSERT INTO "jobs" VALUES(3,'job-a74855fc654f4128','default',NULL,'{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,NULL,'1796a1cf610c856cc976269701e6b98d44c6a62300795b9cb13b483260be413b','paused',NULL,0,'pause',0,0,NULL,0,0,1,0,NULL,0,0,NULL,0.0,NULL,1798219016.18425,NULL,NULL,NULL,NULL);
INSERT INTO "jobs" VALUES(4,'job-fa245e99f52ce7af','default',NULL,'{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,NULL,'1796a1cf610c856cc976269701e6b98d44c6a62300795b9cb13b483260be413b','cancelled',NULL,0,'cancel',0,0,NULL,0,0,1,0,NULL,0,0,NULL,0.0,NULL,1.79821901621681380276e+09,NULL,1.79821901622761130337e+09,NULL,NULL);
INSERT INTO "jobs" VALUES(5,'job-975559159090c213','default',NULL,'{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,NULL,'1796a1cf610c856cc976269701e6b98d44c6a62300795b9cb13b483260be413b','running',NULL,0,'run',0,0,'cpu',1,1,1,0,'955bdc3d30823beb943e0bb6aa89b83f1911c3b1859423ae04ce3fc8e3e5f154',1,1,NULL,0.1,9.0,1.79821901623254346846e+09,1000000005.0,NULL,NULL,NULL);
INSERT INTO "jobs" VALUES(6,'job-7df33d06e2b72a69','default',NULL,'{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,NULL,'1796a1cf610c856cc976269701e6b98d44c6a62300795b9cb13b483260be413b','starting','Starting on the cluster.',0,'run',0,0,'cpu',1,1,1,0,'4192da65d2923add52050a3470a4ecac03365746598a15536e7c6f9c292ac04e',0,0,NULL,0.0,NULL,1.79821901626061892505e+09,1000000006.0,NULL,NULL,NULL);
INSERT INTO "jobs" VALUES(7,'job-803628f8f2e0cdd6','default','operator','{"priority": 3, "model": {"path": "job:job-2d2247e4e711183d"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,'kept','78c38b53ec4afd8c31414337334af41010f8ae4abc3f9ef3b122b144367f84af','queued','Waiting for 1 x CPU: 0 of the cluster''s 2 are free.',0,'run',0,0,'cpu',0,0,1,0,NULL,0,0,NULL,0.0,NULL,1.79821901630501556398e+09,NULL,NULL,NULL,NULL);
CREATE TABLE keys (
	id TEXT NOT NULL, 
	secret_hash TEXT NOT NULL, 
	name TEXT NOT NULL, 
	team TEXT NOT NULL, 
	admin BOOLEAN NOT NULL, 
	created_at DOUBLE NOT NULL, 
	revoked_at DOUBLE, 
	PRIMARY KEY (id), 
	CONSTRAINT keys_by_hash UNIQUE (secret_hash)
);
INSERT INTO "keys" VALUES('key-operator','32c1505552b12214ab63b222bc48139b13490df0876a05a2082084561b83d5ec','operator','default',1,1.79821901578135657315e+09,NULL);
INSERT INTO "keys" VALUES('key-1220754849930ed4','2c04666adf8c15005b2a2a36737fb0722e205598c9c9fa4de19223842338d109','An old laptop','red',0,1.79821901582291555398e+09,1.79821901582666063314e+09);
CREATE TABLE labels (
	job INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	value TEXT NOT NULL, 
	PRIMARY KEY (job, name), 
	FOREIGN KEY(job) REFERENCES jobs (number) ON DELETE CASCADE
);
INSERT INTO "labels" VALUES(1,'owner','qa');
CREATE TABLE needs (
	job INTEGER NOT NULL, 
	needed_id TEXT NOT NULL, 
	PRIMARY KEY (job, needed_id), 
	FOREIGN KEY(job) REFERENCES jobs (number) ON DELETE CASCADE
);
INSERT INTO "needs" VALUES(1,'file-9a63e7c62ea33a7e');
INSERT INTO "needs" VALUES(7,'job-2d2247e4e711183d');
CREATE TABLE tasks (
	id TEXT NOT NULL, 
	team TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	arguments JSON NOT NULL, 
	status TEXT NOT NULL, 
	tries INTEGER NOT NULL, 
	leased_until DOUBLE NOT NULL, 
	result JSON, 
	error TEXT, 
	created_at DOUBLE NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "tasks" VALUES('inspection-d58bc7ff99ba97d3','default','inspection','{"spec": {"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}, "samples": 3, "needs": []}','queued',0,0.0,NULL,NULL,1.79821901633989048008e+09);
CREATE INDEX files_by_state ON files (state);
CREATE INDEX files_by_team ON files (team, number);
CREATE INDEX jobs_by_team ON jobs (team, number);
CREATE INDEX jobs_by_team_and_status ON jobs (team, status, number);
CREATE INDEX jobs_by_status ON jobs (status, number);
CREATE INDEX jobs_by_deleted ON jobs (deleted, number);
CREATE INDEX needs_by_needed ON needs (needed_id);
CREATE INDEX tasks_by_status ON tasks (status, created_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('files',1);
INSERT INTO "sqlite_sequence" VALUES('jobs',7);
COMMIT;
