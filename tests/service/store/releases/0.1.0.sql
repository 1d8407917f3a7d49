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
INSERT INTO "events" VALUES(1,1,'status','{"seq":1,"time":1798221473.093721,"type":"status","status":"running","reason":null,"step":0,"total_steps":null,"workers":null,"user_error":false}');
INSERT INTO "events" VALUES(1,2,'eval','{"seq":2,"time":1798221473.093766,"type":"eval","step":0,"sources":{"training":{"loss":2.5,"loss_tokens":40}}}');
INSERT INTO "events" VALUES(1,3,'mix','{"seq":3,"time":1798221473.0937855,"type":"mix","step":1,"weights":{"training":1.0},"reason":"From the spec.","measured_step":null,"rises":{},"learning_rate_factor":1.0}');
INSERT INTO "events" VALUES(1,4,'step','{"seq":4,"time":1798221473.0938075,"type":"step","step":1,"loss":1.0,"grad_norm":1.0,"learning_rate":0.0001,"seconds":1.0,"tokens":20,"loss_tokens":10,"batch_digest":"d","sources":{"client":{"examples":1,"tokens":20,"loss_tokens":10,"loss":1.0,"weight":1.0}},"progress":0.1,"epochs":0.0,"eta_seconds":9.0,"skipped":false,"data_seconds":0.0,"compute_seconds":0.0,"peak_memory_bytes":0}');
INSERT INTO "events" VALUES(1,5,'notice','{"seq":5,"time":1798221473.0938249,"type":"notice","level":"warning","message":"A notice.","step":null}');
INSERT INTO "events" VALUES(1,6,'checkpoint','{"seq":6,"time":1798221473.108763,"type":"checkpoint","step":1,"path":"checkpoints/step-1","bytes":0}');
INSERT INTO "events" VALUES(1,7,'status','{"seq":7,"time":1798221473.125665,"type":"status","status":"succeeded","reason":null,"step":null,"total_steps":null,"workers":null,"user_error":false}');
INSERT INTO "events" VALUES(5,1,'step','{"seq":1,"time":1798221473.4738426,"type":"step","step":1,"loss":1.0,"grad_norm":1.0,"learning_rate":0.0001,"seconds":1.0,"tokens":20,"loss_tokens":10,"batch_digest":"d","sources":{"client":{"examples":1,"tokens":20,"loss_tokens":10,"loss":1.0,"weight":1.0}},"progress":0.1,"epochs":0.0,"eta_seconds":9.0,"skipped":false,"data_seconds":0.0,"compute_seconds":0.0,"peak_memory_bytes":0}');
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
INSERT INTO "files" VALUES(1,'file-ab6b809710ac4d5f','default','ready','données.jsonl','donn_es.jsonl',0,'fine-tune',4,1.79822147260739731789e+09,1.79822147262532925607e+09);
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
INSERT INTO "jobs" VALUES(1,'job-c2cf6fee45d631a2','default','operator','{"model": {"path": "tests/model"}, "sources": [{"name": "training", "path": "file-ab6b809710ac4d5f", "holdout": 0}], "eval": {"select": "last"}}','{"model": "tests/model", "training_file": "file-ab6b809710ac4d5f", "metadata": {"owner": "qa"}}',NULL,'06feeaab433e00f0356b2d104e061d72565e53aa810edf1766e463cd39f217fc','succeeded',NULL,0,'run',0,0,'cpu',1,1,1,0,NULL,7,1,200,1.0,NULL,1.7982214729298973084e+09,1000000001.0,1000000002.0,NULL,NULL);
INSERT INTO "jobs" VALUES(2,'job-5d63d4a7ea63b34c','default',NULL,'{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,NULL,'1796a1cf610c856cc976269701e6b98d44c6a62300795b9cb13b483260be413b','failed','The source client is empty.',1,'run',0,0,'cpu',1,1,1,0,NULL,0,0,NULL,0.0,NULL,1.79822147317837309835e+09,1000000003.0,1000000004.0,NULL,NULL);
INSERT INTO "jobs" VALUES(3,'job-0c0cd864b1565c92','default',NULL,'{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,NULL,'1796a1cf610c856cc976269701e6b98d44c6a62300795b9cb13b483260be413b','paused',NULL,0,'pause',0,0,NULL,0,0,1,0,NULL,0,0,NULL,0.0,NULL,1.79822147326347160341e+09,NULL,NULL,NULL,NULL);
INSERT INTO "jobs" VALUES(4,'job-fc32a27025dfa8d3','default',NULL,'{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,NULL,'1796a1cf610c856cc976269701e6b98d44c6a62300795b9cb13b483260be413b','cancelled',NULL,0,'cancel',0,0,NULL,0,0,1,0,NULL,0,0,NULL,0.0,NULL,1.79822147332008075706e+09,NULL,1.79822147335820221904e+09,NULL,NULL);
INSERT INTO "jobs" VALUES(5,'job-7c04699d2e536bc3','default',NULL,'{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,NULL,'1796a1cf610c856cc976269701e6b98d44c6a62300795b9cb13b483260be413b','running',NULL,0,'run',0,0,'cpu',1,1,1,0,'c093fc6426391f6a708f0c07364951f9b1ce58ba0e985ae3a2b8f5ea7b76748a',1,1,NULL,0.1,9.0,1.79822147337722635274e+09,1000000005.0,NULL,NULL,NULL);
INSERT INTO "jobs" VALUES(6,'job-c8be76e1a90aa3f9','default',NULL,'{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,NULL,'1796a1cf610c856cc976269701e6b98d44c6a62300795b9cb13b483260be413b','starting','Starting on the cluster.',0,'run',0,0,'cpu',1,1,1,0,'84d26a1e7be904e615d76f04a5d260173a43bc973f1cb7b078d97451ee5ef55c',0,0,NULL,0.0,NULL,1.79822147343575644497e+09,1000000006.0,NULL,NULL,NULL);
INSERT INTO "jobs" VALUES(7,'job-70b391110440ba43','default','operator','{"priority": 3, "model": {"path": "job:job-c2cf6fee45d631a2"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,'kept','2e464b2f998851accdcfb848e6926d208c3277679946852de78726bf10c2b587','queued','Waiting for 1 x CPU: 0 of the cluster''s 2 are free.',0,'run',0,0,'cpu',0,0,1,0,NULL,0,0,NULL,0.0,NULL,1.79822147349996948242e+09,NULL,NULL,NULL,NULL);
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
INSERT INTO "keys" VALUES('key-operator','32c1505552b12214ab63b222bc48139b13490df0876a05a2082084561b83d5ec','operator','default',1,1.798221472429306984e+09,NULL);
INSERT INTO "keys" VALUES('key-50c73cb20173fb4f','185c88990d6e82eb59098cfa140856988a1873ac1baebce4f61e1a9bffbc2449','An old laptop','red',0,1.79822147252689409253e+09,1.79822147252960181243e+09);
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
INSERT INTO "needs" VALUES(1,'file-ab6b809710ac4d5f');
INSERT INTO "needs" VALUES(7,'job-c2cf6fee45d631a2');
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
INSERT INTO "tasks" VALUES('inspection-0f9044e306214247','default','inspection','{"spec": {"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}, "samples": 3, "needs": []}','queued',0,0.0,NULL,NULL,1.79822147357939457891e+09);
CREATE INDEX files_by_state ON files (state);
CREATE INDEX files_by_team ON files (team, number);
CREATE INDEX jobs_by_deleted ON jobs (deleted, number);
CREATE INDEX jobs_by_team ON jobs (team, number);
CREATE INDEX jobs_by_status ON jobs (status, number);
CREATE INDEX jobs_by_team_and_status ON jobs (team, status, number);
CREATE INDEX needs_by_needed ON needs (needed_id);
CREATE INDEX tasks_by_status ON tasks (status, created_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('files',1);
INSERT INTO "sqlite_sequence" VALUES('jobs',7);
COMMIT;
