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
INSERT INTO "events" VALUES(2,1,'step','{"seq":1,"time":0.0,"type":"step","step":1,"loss":1.0,"grad_norm":1.0,"learning_rate":0.0001,"seconds":1.0,"tokens":20,"loss_tokens":10,"batch_digest":"d","sources":{"client":{"examples":1,"tokens":20,"loss_tokens":10,"loss":1.0,"weight":1.0}},"progress":0.1,"epochs":0.0,"eta_seconds":9.0,"skipped":false,"data_seconds":0.0,"compute_seconds":0.0,"peak_memory_bytes":0}');
INSERT INTO "events" VALUES(3,1,'step','{"seq":1,"time":0.0,"type":"step","step":1,"loss":1.0,"grad_norm":1.0,"learning_rate":0.0001,"seconds":1.0,"tokens":20,"loss_tokens":10,"batch_digest":"d","sources":{"client":{"examples":1,"tokens":20,"loss_tokens":10,"loss":1.0,"weight":1.0}},"progress":0.1,"epochs":0.0,"eta_seconds":9.0,"skipped":false,"data_seconds":0.0,"compute_seconds":0.0,"peak_memory_bytes":0}');
INSERT INTO "events" VALUES(3,2,'status','{"seq":2,"time":0.0,"type":"status","status":"stopped","reason":null,"step":null,"total_steps":null,"workers":null,"user_error":false}');
INSERT INTO "events" VALUES(4,1,'status','{"seq":1,"time":1798581333.2867508,"type":"status","status":"running","reason":null,"step":0,"total_steps":null,"workers":null,"user_error":false}');
INSERT INTO "events" VALUES(4,2,'eval','{"seq":2,"time":1798581333.2868023,"type":"eval","step":0,"sources":{"training":{"loss":2.5,"loss_tokens":40}}}');
INSERT INTO "events" VALUES(4,3,'mix','{"seq":3,"time":1798581333.2868183,"type":"mix","step":1,"weights":{"training":1.0},"reason":"From the spec.","measured_step":null,"rises":{},"learning_rate_factor":1.0}');
INSERT INTO "events" VALUES(4,4,'step','{"seq":4,"time":1798581333.2868328,"type":"step","step":1,"loss":1.0,"grad_norm":1.0,"learning_rate":0.0001,"seconds":1.0,"tokens":20,"loss_tokens":10,"batch_digest":"d","sources":{"client":{"examples":1,"tokens":20,"loss_tokens":10,"loss":1.0,"weight":1.0}},"progress":0.1,"epochs":0.0,"eta_seconds":9.0,"skipped":false,"data_seconds":0.0,"compute_seconds":0.0,"peak_memory_bytes":0}');
INSERT INTO "events" VALUES(4,5,'notice','{"seq":5,"time":1798581333.2868505,"type":"notice","level":"warning","message":"A notice.","step":null}');
INSERT INTO "events" VALUES(4,6,'checkpoint','{"seq":6,"time":1798581333.322471,"type":"checkpoint","step":1,"path":"checkpoints/step-1","bytes":0}');
INSERT INTO "events" VALUES(4,7,'status','{"seq":7,"time":1798581333.348086,"type":"status","status":"succeeded","reason":null,"step":null,"total_steps":null,"workers":null,"user_error":false}');
INSERT INTO "events" VALUES(8,1,'step','{"seq":1,"time":1798581333.7932749,"type":"step","step":1,"loss":1.0,"grad_norm":1.0,"learning_rate":0.0001,"seconds":1.0,"tokens":20,"loss_tokens":10,"batch_digest":"d","sources":{"client":{"examples":1,"tokens":20,"loss_tokens":10,"loss":1.0,"weight":1.0}},"progress":0.1,"epochs":0.0,"eta_seconds":9.0,"skipped":false,"data_seconds":0.0,"compute_seconds":0.0,"peak_memory_bytes":0}');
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
INSERT INTO "files" VALUES(1,'file-ddda6c77437cdfc3','default','ready','données.jsonl','donn_es.jsonl',0,'fine-tune',4,1.798581332987336874e+09,1.79858133301731562612e+09);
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
INSERT INTO "jobs" VALUES(1,'job-b7cd84e42fccf2a5','default',NULL,'{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}], "train": {"batch_tokens": 1000000000000}}',NULL,NULL,'f837e3ac4209a040eeacf368d97b38b9277f92a46f73512261a55e936bf70010','failed','It died 4 times in a row without saving anything new; the last time, its driver was ended by signal 9.',0,'run',0,0,'cpu',4,1,1,4,NULL,0,0,NULL,0.0,NULL,1.79858133224927115435e+09,1000000001.0,1000000005.0,NULL,NULL);
INSERT INTO "jobs" VALUES(2,'job-00254bbd169dcf98','default','operator','{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,'run:932224711d402aa0dc3e1544c6913df02fb7a1b89bf07f38c5dfefe8bc40e2bc',NULL,'running','Saving, and then pausing.',0,'pause',1,0,NULL,0,0,1,0,NULL,1,1,NULL,0.1,9.0,1.7985813328222203254e+09,1.79858133282214379313e+09,NULL,'s3://bucket/going',1.79858133282214379313e+09);
INSERT INTO "jobs" VALUES(3,'job-52f97594fedecb95','default','operator','{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,'run:ae2393a12a2ee905a140aa4828c5fc5800c5c83ad50748d9477148b1891b07b5',NULL,'paused','Its run was stopped. The same command goes on with it.',0,'run',0,0,NULL,0,0,1,0,NULL,2,1,NULL,0.1,NULL,1.79858133289143562322e+09,1.79858133289138221733e+09,NULL,'s3://bucket/stopped',1.79858133289138221733e+09);
INSERT INTO "jobs" VALUES(4,'job-ba69f13fa7f02904','default','operator','{"model": {"path": "tests/model"}, "sources": [{"name": "training", "path": "file-ddda6c77437cdfc3", "holdout": 0}], "eval": {"select": "last"}}','{"model": "tests/model", "training_file": "file-ddda6c77437cdfc3", "metadata": {"owner": "qa"}}',NULL,'65b95b456f3a0fdf199a3539d1a7ae11bb25d43908a2596c40830abe2844a247','succeeded',NULL,0,'run',0,0,'cpu',1,1,1,0,NULL,7,1,200,1.0,NULL,1.79858133315927553176e+09,1000000006.0,1000000007.0,NULL,NULL);
INSERT INTO "jobs" VALUES(5,'job-463fa102c7a8f51c','default',NULL,'{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,NULL,'1796a1cf610c856cc976269701e6b98d44c6a62300795b9cb13b483260be413b','failed','The source client is empty.',1,'run',0,0,'cpu',1,1,1,0,NULL,0,0,NULL,0.0,NULL,1.79858133341344285016e+09,1000000008.0,1000000009.0,NULL,NULL);
INSERT INTO "jobs" VALUES(6,'job-95585869ddccd509','default',NULL,'{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,NULL,'1796a1cf610c856cc976269701e6b98d44c6a62300795b9cb13b483260be413b','paused',NULL,0,'pause',0,0,NULL,0,0,1,0,NULL,0,0,NULL,0.0,NULL,1.79858133353399157524e+09,NULL,NULL,NULL,NULL);
INSERT INTO "jobs" VALUES(7,'job-724de57235706d42','default',NULL,'{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,NULL,'1796a1cf610c856cc976269701e6b98d44c6a62300795b9cb13b483260be413b','cancelled',NULL,0,'cancel',0,0,NULL,0,0,1,0,NULL,0,0,NULL,0.0,NULL,1.798581333582896471e+09,NULL,1.79858133361502909664e+09,NULL,NULL);
INSERT INTO "jobs" VALUES(8,'job-cba55bd4eebbfcf8','default',NULL,'{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,NULL,'1796a1cf610c856cc976269701e6b98d44c6a62300795b9cb13b483260be413b','running',NULL,0,'run',0,0,'cpu',1,1,1,0,'c100f916612af43e4797eeea9a946c6825224651c80849af39ea1cc8c118db62',1,1,NULL,0.1,9.0,1.79858133363402152059e+09,1000000010.0,NULL,NULL,NULL);
INSERT INTO "jobs" VALUES(9,'job-87e1e95e97e1f187','default',NULL,'{"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,NULL,'1796a1cf610c856cc976269701e6b98d44c6a62300795b9cb13b483260be413b','starting','Starting on the cluster.',0,'run',0,0,'cpu',1,1,1,0,'e39a4c123ded42d033004bc9003db67f9672d9404dc837ee8cd3ef6a95b4bf08',0,0,NULL,0.0,NULL,1.79858133373412704472e+09,1000000011.0,NULL,NULL,NULL);
INSERT INTO "jobs" VALUES(10,'job-f1ed31c7cb79d7b4','default','operator','{"priority": 3, "model": {"path": "job:job-ba69f13fa7f02904"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}',NULL,'kept','6e09404abfdbd30feaa5162eaaae25a6e9fd0471b12e95dc2d1d035fb5007f64','queued','Waiting for 1 x CPU: 0 of the cluster''s 2 are free.',0,'run',0,0,'cpu',0,0,1,0,NULL,0,0,NULL,0.0,NULL,1.79858133380904746051e+09,NULL,NULL,NULL,NULL);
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
INSERT INTO "keys" VALUES('key-operator','32c1505552b12214ab63b222bc48139b13490df0876a05a2082084561b83d5ec','operator','default',1,1.79858133215949797631e+09,NULL);
INSERT INTO "keys" VALUES('key-ea1ba6bebdcb49cf','80f30b5efdea3dd348d567d5bce3f04c18a1dfd084c6d40b1c2f2d0718b63ee9','An old laptop','red',0,1.79858133294007968899e+09,1.79858133295015478131e+09);
CREATE TABLE labels (
	job INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	value TEXT NOT NULL, 
	PRIMARY KEY (job, name), 
	FOREIGN KEY(job) REFERENCES jobs (number) ON DELETE CASCADE
);
INSERT INTO "labels" VALUES(4,'owner','qa');
CREATE TABLE needs (
	job INTEGER NOT NULL, 
	needed_id TEXT NOT NULL, 
	PRIMARY KEY (job, needed_id), 
	FOREIGN KEY(job) REFERENCES jobs (number) ON DELETE CASCADE
);
INSERT INTO "needs" VALUES(4,'file-ddda6c77437cdfc3');
INSERT INTO "needs" VALUES(10,'job-ba69f13fa7f02904');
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
INSERT INTO "tasks" VALUES('inspection-9f24aa1c09022404','default','inspection','{"spec": {"model": {"path": "tests/model"}, "sources": [{"name": "client", "path": "hf://datasets/tests/rows"}]}, "samples": 3, "needs": []}','queued',0,0.0,NULL,NULL,1.79858133386572074888e+09);
CREATE INDEX files_by_state ON files (state);
CREATE INDEX files_by_team ON files (team, number);
CREATE INDEX jobs_by_status ON jobs (status, number);
CREATE INDEX jobs_by_team ON jobs (team, number);
CREATE INDEX jobs_by_deleted ON jobs (deleted, number);
CREATE INDEX jobs_by_team_and_status ON jobs (team, status, number);
CREATE INDEX needs_by_needed ON needs (needed_id);
CREATE INDEX tasks_by_status ON tasks (status, created_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',10);
INSERT INTO "sqlite_sequence" VALUES('files',1);
COMMIT;
